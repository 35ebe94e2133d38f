"""Starts Flower's real daemons on loopback, and ends every process that they leave."""

import csv
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


class Flower:
    """A directory, a Flower home and an environment of one test's own."""

    def __init__(self, directory):
        self.directory, self._mark = directory, str(uuid.uuid4())
        self.home = directory / "flwr-home"
        self.home.mkdir()
        self._environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "FLWR_HOME": str(self.home),
            "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(self.find_free_port()),
            "PYTHONUNBUFFERED": "1",
        }

    @staticmethod
    def find_free_port():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            return listener.getsockname()[1]

    def start(self, name, command, **environment):
        """The output goes to NAME.log. All that the command starts inherits a mark, by which `stop` finds it."""
        environment = self._environment | {"TEST_PROCESS_MARK": f"{self._mark}/{name}/"} | environment
        with (self.directory / f"{name}.log").open("w") as log:
            return subprocess.Popen(shlex.split(command), cwd=self.directory, env=environment, stdout=log, stderr=log)

    def run(self, command, **environment):
        status = self.start("command", command, **environment).wait(400)
        assert status == 0, self.read_log("command")
        return self.read_log("command")

    def read_log(self, name):
        return (self.directory / f"{name}.log").read_text()

    def stop(self, name=None):
        mark = f"TEST_PROCESS_MARK={self._mark}/{f'{name}/' if name else ''}".encode()
        while True:
            marked = []
            for environment in Path("/proc").glob("[0-9]*/environ"):
                with suppress(OSError):
                    if mark in environment.read_bytes():
                        marked.append(int(environment.parent.name))
                        os.kill(marked[-1], signal.SIGKILL)
            if not marked:
                return
            time.sleep(0.1)

    @staticmethod
    def wait_until(condition, timeout_s=180):
        deadline = time.monotonic() + timeout_s
        while not (result := condition()):
            assert time.monotonic() < deadline, "timed out"
            time.sleep(0.2)
        return result

    def wait_for_port(self, port):
        def is_open():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        self.wait_until(is_open)

    def read_metrics(self, run):
        with (self.directory / run / "metrics.csv").open() as file:
            return [
                {key: float(row[key]) for key in row if key != "seconds" and row[key] != "nan"}
                for row in csv.DictReader(file)
            ]

    @cached_property
    def app_directory(self):
        """A copy of this project's app. Each `flwr run` on the checkout takes seconds to list the files of .venv."""
        directory = self.directory / "app"
        for name in ("floa_flower", "conf", "simulation"):
            shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", directory)
        return directory

    def format_run_command(self, overrides, options="", app_directory=None):
        """The command that submits this project's own app."""
        run_config = f'overrides="{overrides}"'
        return f"flwr run {app_directory or self.app_directory} {options} --stream -c {shlex.quote(run_config)}"


@pytest.fixture
def flower(tmp_path):
    if sys.platform != "linux":
        pytest.skip("finds the processes to end in /proc")
    flower = Flower(tmp_path)
    yield flower
    flower.stop()
    sys.modules.pop("my_radio", None)  # The `floa` fixture imports it from this test's directory.

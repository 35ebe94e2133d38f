"""Follows docs/deployment.md, with every machine on loopback."""

import os
import re
import shutil
import ssl
from contextlib import suppress
from http.client import HTTPSConnection
from pathlib import Path

import pytest

GUIDE = Path(__file__).parents[2] / "docs/deployment.md"
RUN = "devices=3 seed=2 scheme=a_dsgd"
SYSTEM_PATH = f"{os.environ['PATH']}:/usr/sbin"


def read_code_block(start):
    return re.search(rf"```\w+\n({start}.*?)```", GUIDE.read_text(), re.DOTALL)[1].replace("\\\n", "")


def get_http_status(flower, path):
    """Of a request to the proxy."""
    context = ssl.create_default_context(cafile=flower.directory / "ca.crt")
    connection = HTTPSConnection("127.0.0.1", flower.proxy_port, context=context)
    connection.request("POST", path, b"")
    return connection.getresponse().status


def start_node(flower, index, port):
    flower.start(
        f"node{index}",
        f"flower-supernode --root-certificates ca.crt --superlink 127.0.0.1:{port} "
        f"--auth-supernode-private-key node{index} --host 127.0.0.1 --port {flower.find_free_port()} "
        f"--node-config 'partition-id={index} data=\"{flower.directory}/shares/device-{index}.npz\"'",
    )


@pytest.fixture
def deployment(flower, request):
    """A SuperLink behind nginx with three registered nodes, and a fourth node that is not registered."""
    if not shutil.which("nginx", path=SYSTEM_PATH) and "CI" not in os.environ:
        pytest.skip("needs nginx")
    port, flower.proxy_port = flower.find_free_port(), flower.find_free_port()
    certificates = read_code_block("SERVER=")
    (flower.directory / "certificates.sh").write_text(
        re.sub(r"SERVER=\S+", "SERVER=IP:127.0.0.1", certificates, count=1)
    )
    flower.run("sh -e certificates.sh")
    flower.run(f"floa-split shares {RUN}")
    (flower.home / "config.toml").write_text(
        f'[superlink]\ndefault = "lab"\n[superlink.lab]\naddress = "127.0.0.1:{port}"\n'
        f'root-certificates = "{flower.directory}/ca.crt"\n'
    )
    flower.start("superlink", read_code_block("flower-superlink").replace("8000", str(port)))
    proxy = read_code_block("pid nginx").replace("8000", str(port)).replace("8443", f"127.0.0.1:{flower.proxy_port}")
    (flower.directory / "nginx.conf").write_text(proxy)
    # nginx overwrites its environment, by which the fixture finds processes.
    nginx = flower.start("nginx", read_code_block("nginx -p").replace("$PWD", str(flower.directory)), PATH=SYSTEM_PATH)
    request.addfinalizer(lambda: (nginx.terminate(), nginx.wait()))
    flower.wait_for_port(port)
    flower.wait_for_port(flower.proxy_port)
    for index in range(4):
        flower.run(f"ssh-keygen -q -t ecdsa -b 384 -N '' -f node{index}")
        if index < 3:
            flower.run(f"flwr supernode register node{index}.pub lab")
        start_node(flower, index, flower.proxy_port)
    return flower


def test_three_authenticated_nodes_train_as_in_process_and_survive_a_kill(deployment, floa):
    flower = deployment
    flower.wait_until(lambda: "Failed to activate SuperNode" in flower.read_log("node3"))
    flower.stop("node3")
    for path in (
        "/v1/control/start-run",
        "/v1/runtime/get-nodes",
        "/v1/fleet/../control/start-run",
        "/v1/fleet/%2e%2e/control/list-runs",
    ):
        assert get_http_status(flower, path) == 403
    on_nodes = f"{RUN} dataset=arrays dataset.path={flower.directory}/shares/test.npz"
    output = flower.run(
        flower.format_run_command(
            f"{on_nodes} devices_per_round=2 rounds=2 output_dir={flower.directory}/deployed", "lab"
        )
    )
    assert "Round 2/2" in output, output
    assert floa(f"{RUN} devices_per_round=2 rounds=2 output_dir=in-process") == 0
    assert flower.read_metrics("deployed") == [
        pytest.approx(row, rel=1e-5) for row in flower.read_metrics("in-process")
    ]

    flower.start("resume", flower.format_run_command(f"resume={flower.directory}/deployed rounds=3", "lab")).wait(120)
    assert "memory was on the nodes" in flower.read_log("resume") and len(flower.read_metrics("deployed")) == 2

    # Node 2 now blocks on reading its data, which shows when it is in the middle of a round.
    data = flower.directory / "shares/device-2.npz"
    data.unlink()
    os.mkfifo(data)

    def open_once_read():
        with suppress(OSError):
            return os.open(data, os.O_WRONLY | os.O_NONBLOCK)

    run = flower.start(
        "run",
        flower.format_run_command(f"{on_nodes} rounds=2 output_dir={flower.directory}/killed", "lab"),
    )
    pipe = flower.wait_until(open_once_read)
    flower.stop("node2")
    os.close(pipe)
    assert run.wait(300) == 0
    first, second = flower.read_metrics("killed")
    assert first["rejected_replies"] == 1 and first["side_information"] == second["side_information"] == 2
    assert second["loss"] < first["loss"]

"""The ServerApp for `flwr run`, on Ray or on real nodes."""

import shlex
import time

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from floa_flower.experiment.analysis.summary import format_run_summary, format_scores
from floa_flower.experiment.config.compose import compose_config
from floa_flower.experiment.config.overrides import drop_overrides, find_override_value
from floa_flower.experiment.errors import RunError
from floa_flower.experiment.runtime.backends.messages import MessageBackend
from floa_flower.experiment.runtime.federation import open_federation
from floa_flower.experiment.runtime.runner import write_final_outputs
from floa_flower.experiment.storage.resume import get_resume_path, load_job
from floa_flower.experiment.storage.run_directory import open_run

_CONNECT_TIMEOUT_S, _STABLE_INTERVAL_S = 120, 2

server_app = ServerApp()


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    """Run the experiment that the run config's `overrides` describe."""
    serve(grid, shlex.split(str(context.run_config["overrides"])))


def serve(grid: Grid, overrides: list[str]) -> None:
    """Run or resume one experiment on `grid`. Raise RunError if it fails or diverges."""
    if path := get_resume_path(overrides):
        job = load_job(path, overrides)
        config, overrides = job.config, job.overrides
    else:
        if find_override_value(overrides, "backend") not in (None, "flower"):
            raise RunError("flwr run trains through messages, so it requires backend=flower; remove backend")
        config = compose_config(overrides := [*drop_overrides(overrides, ["backend"]), "backend=flower"])
    config["devices"] = _wait_for_nodes(grid, config["devices"])
    overrides = [*overrides, f"devices={config['devices']}"]
    with open_run(config, overrides) as directory, open_federation(directory.state.config) as federation:
        print(f"Results: {directory.path}", flush=True)
        directory.begin(federation.prepare(directory.state), federation.scheme.conditions())
        backend = MessageBackend(grid, map, config["round_timeout_s"], bool(federation.trainer.algorithm.state_names))
        for state in federation.train(directory.state, backend):
            directory.advance(state)
            print(f"Round {len(state.rows)}/{config['rounds']}: {format_scores(state.rows[-1])}", flush=True)
        write_final_outputs(directory, federation, map)
    print(format_run_summary(directory), flush=True)
    if directory.state.diverged:
        raise RunError("the run diverged; reduce training.learning_rate or the radio's error")


def _wait_for_nodes(grid: Grid, devices: int | None) -> int:
    """Return the node count once it equals `devices` or, if that is None, once it has stopped changing."""
    started = changed = time.monotonic()
    count = 0
    while True:
        previous, count, now = count, len(list(grid.get_node_ids())), time.monotonic()
        changed = changed if count == previous else now
        if count == devices or (devices is None and count and now - changed > _STABLE_INTERVAL_S):
            return count
        if count > (devices or count) or now - started > _CONNECT_TIMEOUT_S:
            remedy = "in a simulation, pass --federation-config num-supernodes=N with N equal to devices"
            raise RunError(f"devices={devices}, but {count} nodes are connected; {remedy}")
        time.sleep(0.2)

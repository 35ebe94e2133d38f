import pytest
from flwr.app import Message, RecordDict
from flwr.server import client_manager
from flwr.serverapp.strategy import strategy, strategy_utils

from floa_flower import InProcessGrid, OverTheAir, schemes
from floa_flower.flower import patches
from tests.flower.harness import build_client_app, build_stock_strategy, run_federation


def test_the_server_and_every_client_get_the_run_config():
    received = []

    def record_config(message, context, call_next):
        received.append(context.run_config)
        return call_next(message, context)

    grid = InProcessGrid(build_client_app("message", mods=[record_config]), 3, run_config={"lr": 0.5})
    run_federation("message", OverTheAir(build_stock_strategy("message"), schemes.ideal()), None, grid=grid, rounds=1)
    assert [grid.context.run_config, *received] == 4 * [{"lr": 0.5}]


def test_the_task_identity_is_restored():
    identity = pytest.importorskip("flwr.supercore.task_identity").TaskIdentity
    with patches.set_task_identity(77, 88):
        with InProcessGrid(build_client_app("message"), 1):
            assert identity.run_id != 77
        assert (identity.run_id, identity.node_id) == (77, 88)
    with pytest.raises(RuntimeError, match="not set"):
        _ = identity.run_id


def test_waiting_ends_when_a_node_disappears():
    pytest.importorskip("flwr.supercore.task_identity")

    class DeadNodeGrid(InProcessGrid):
        is_in_process = False

        def get_node_ids(self):
            return []

        def pull_messages(self, *_):
            return []

    with DeadNodeGrid(build_client_app("message"), 1) as grid:
        (reply,) = patches.send_and_receive(grid, [Message(RecordDict(), 2, "train")], 3600)
    assert "unavailable" in reply.error.reason


def test_a_run_leaves_flowers_modules_as_they_were():
    modules = (client_manager, strategy, strategy_utils)
    before = [dict(vars(module)) for module in modules]
    run_federation(
        "message",
        OverTheAir(build_stock_strategy("message", fraction=0.5), schemes.ideal()),
        build_client_app("message"),
    )
    assert [vars(module) for module in modules] == before

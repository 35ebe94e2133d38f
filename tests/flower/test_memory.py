import logging
from dataclasses import dataclass

import numpy as np
import pytest

from floa_flower import InProcessGrid, OverTheAir, schemes
from floa_flower.radio import Encoder, Payload
from tests.flower.harness import (
    APIS,
    assert_same_model,
    build_client_app,
    build_stock_strategy,
    run_federation,
    run_over_the_air,
)
from tests.radio.parts import Counting, Hoarding, TopK

SCHEME = schemes.baa(encoder=TopK(), power_rule=Counting())


def test_memory_lasts_through_unsampled_rounds_wherever_it_is_stored():
    ways = [("message", "server"), ("message", "mod"), ("classic", "mod"), ("classic", "class")]
    first, *others = (
        run_over_the_air(api, SCHEME, build_client_app(api, encoding=encoding), nodes=8, fraction=0.4, rounds=8)
        for api, encoding in ways
    )
    assert first.metrics["radio-rounds-seen"] == list(range(1, 9))
    for other in others:
        assert_same_model(first.model, other.model)
        assert all(other.metrics[name] == first.metrics[name] for name in ("radio-mse", "radio-left-over"))


@pytest.mark.parametrize("api", APIS)
def test_under_the_mod_memory_is_in_the_nodes_state_and_a_new_run_does_not_inherit_it(api):
    class PersistentGrid(InProcessGrid):
        def __exit__(self, *_):
            self._patches.close()

    grid, strategy = PersistentGrid(build_client_app(api), 5), OverTheAir(build_stock_strategy(api), SCHEME)
    first = run_federation(api, strategy, None, grid=grid)
    assert all("over-the-air" in context.state for context in grid.contexts.values())
    assert not strategy.memory.devices and strategy.stateful_device_ids == set(range(5))
    assert_same_model(
        run_federation(api, OverTheAir(build_stock_strategy(api), SCHEME), None, grid=grid).model, first.model
    )


def test_a_node_that_has_lost_its_memory_is_logged(caplog):
    def restart(message, context, call_next):
        if context.node_config["partition-id"] == 2 and message.content["config"]["server-round"] == 3:
            context.state.clear()
        return call_next(message, context)

    with caplog.at_level(logging.WARNING, "flwr"):
        run_over_the_air("message", SCHEME, build_client_app("message", mods=[restart]), rounds=4)
    assert caplog.text.count("has lost its encoder's memory") == 1 and "Device 2" in caplog.text


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("encoding", ["mod", "server"])
def test_an_encoder_that_keeps_state_in_itself_is_refused(api, encoding):
    with pytest.raises(ValueError, match=r"Hoarding keeps state in itself.*sender\.memory"):
        run_over_the_air(api, schemes.baa(encoder=Hoarding()), build_client_app(api, encoding=encoding))


@dataclass(frozen=True)
class Resized(Encoder):
    kind: str
    length: int

    def encode(self, update, sender):
        values = np.resize(update, self.length)
        if self.kind == "integers":
            return Payload.integers(np.sign(values) * 3, 0.01, largest=3)
        return Payload(values) if self.kind == "values" else Payload.signs(values > 0, 0.01)

    def decode(self, received, round):
        return np.resize(received, round.entries)


@pytest.mark.parametrize(("kind", "bits"), [("values", 32), ("signs", 1), ("integers", 3)])
def test_airtime_and_upload_bytes_follow_the_payload(kind, bits):
    sizes, symbols = [], []

    def measure(message, context, call_next):
        reply = call_next(message, context)
        sizes.append(reply.content["trained"].count_bytes())
        return reply

    for length in (8, 808):
        scheme = schemes.paa(encoder=Resized(kind, length), free_side_information=True)
        packed, plain = (
            run_over_the_air(
                "message", scheme, build_client_app("message", encoding=encoding, mods=mods), nodes=2, rounds=1
            )
            for encoding, mods in (("mod", [measure]), ("server", []))
        )
        assert_same_model(packed.model, plain.model)
        symbols += packed.metrics["radio-symbols"]
    assert symbols == [8, 808] and sizes[-1] - sizes[0] == 100 * bits

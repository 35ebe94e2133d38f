from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import pytest

from floa_flower import schemes
from floa_flower.radio import (
    AlignedUplink,
    Analog,
    Channel,
    Encoder,
    Fading,
    Link,
    Memory,
    NoFading,
    Payload,
    PerfectAlignment,
    Scheme,
    ThresholdRule,
    Transmission,
    TruncatedInversion,
    Uplink,
)
from floa_flower.radio.error_measurement import compute_probe
from tests.radio.parts import Counting, Hoarding, TopK

UPDATES = np.random.default_rng(0).standard_normal((5, 3, 40))


def test_error_feedback_conserves_the_sum_and_does_not_mutate_earlier_results():
    scheme, memory, results = schemes.ideal(encoder=TopK()), None, []
    for number, updates in enumerate(UPDATES, 1):
        results.append(scheme.aggregate(updates, round=number, memory=memory))
        memory = Memory.from_flat(results[-1].memory.flatten())
    residual = np.mean([arrays["residual"] for arrays in memory.devices.values()], axis=0)
    np.testing.assert_allclose(sum(result.estimate for result in results) + residual, UPDATES.mean(axis=1).sum(axis=0))
    repeated = scheme.aggregate(UPDATES[1], round=2, memory=results[0].memory)
    np.testing.assert_array_equal(repeated.estimate, results[1].estimate)
    assert results[0].metrics == {
        "left-over": pytest.approx(np.mean([np.sum(m["residual"] ** 2) for m in results[0].memory.devices.values()]))
    }


def test_the_server_has_memory_and_metrics_too():
    scheme = schemes.paa(power_rule=Counting())
    second = scheme.aggregate(UPDATES[0], round=2, memory=scheme.aggregate(UPDATES[0]).memory)
    assert second.memory.server == {"power_rule/count": 2} and second.to_row()["rounds_seen"] == 2


def increment_count(memory, increment):
    assert type(memory) is dict and set(memory) <= {"count"}
    memory["count"] = memory.get("count", 0) + increment


class CountingEncoder(Analog):
    def decode(self, received, round):
        increment_count(round.memory, 1)
        return received

    def noise_gain(self, round):
        return 1.0  # Enables the second decode, for predicted_mse, which must not change the memory.


class CountingAlignment(PerfectAlignment):
    def waveforms(self, signals, weights, round):
        increment_count(round.memory, 10)
        return super().waveforms(signals, weights, round)


class CountingRule(TruncatedInversion):
    def allocate(self, demand):
        assert demand.memory is demand.round.memory
        increment_count(demand.memory, 100)
        return super().allocate(demand)


class CountingFading(NoFading):
    def draw(self, round, blocks):
        increment_count(round.memory, 1000)
        return super().draw(round, blocks)


class CountingUplink(AlignedUplink):
    def transmit(self, signals, weights, round):
        increment_count(round.memory, 10_000)
        return super().transmit(signals, weights, round)


def test_components_that_use_the_same_key_keep_separate_values():
    uplink = CountingUplink(CountingAlignment(), CountingRule(), link=Link(channel=Channel(CountingFading())))
    scheme = Scheme(CountingEncoder(), uplink)
    other_arrays = {"float16 remainder/w": 7, "count": 8, "encoder": 9}
    memory = Memory({key: np.array(value) for key, value in other_arrays.items()})
    for number in (1, 2, 3):
        memory = Memory.from_flat(scheme.aggregate(UPDATES[0], round=number, memory=memory).memory.flatten())
    assert memory.server == other_arrays | {
        "encoder/count": 3,
        "alignment/count": 30,
        "power_rule/count": 300,
        "fading/count": 3000,
        "uplink/count": 30_000,
    }


def test_a_custom_uplink_does_not_share_memory_with_its_fading_model():
    class DrawingUplink(Uplink):
        def transmit(self, signals, weights, round):
            increment_count(round.memory, 1)
            self.link.channel.draw(round.only(weights > 0), range(1))
            return Transmission(signals.weighted_sum(weights), weights > 0, 1, np.zeros(len(weights)))

    scheme = Scheme(Analog(), DrawingUplink(link=Link(channel=Channel(CountingFading()))))
    result = scheme.aggregate(UPDATES[0], round=2, memory=scheme.aggregate(UPDATES[0]).memory)
    assert result.memory.server == {"uplink/count": 2, "fading/count": 2000}


@dataclass(frozen=True)
class StoringRule(TruncatedInversion):
    key: object = "unused"

    def allocate(self, demand):
        demand.memory[self.key] = 0.01
        return super().allocate(demand)


@pytest.mark.parametrize("key", ["gain", "ceiling", "encoder/gain"])
def test_a_power_rules_key_does_not_change_the_sketch(key):
    updates = np.random.default_rng(0).standard_normal((4, 20_000))
    actual, expected = (
        scheme.aggregate(updates, round=2, memory=scheme.aggregate(updates).memory).estimate
        for scheme in (schemes.sketched(power_rule=StoringRule(0.1, key)), schemes.sketched())
    )
    np.testing.assert_array_equal(actual, expected)


def test_a_memory_key_must_be_a_string():
    with pytest.raises(ValueError, match="memory must map strings to numbers"):
        schemes.baa(power_rule=StoringRule(key=3)).aggregate(UPDATES[0])


class InstanceStateEncoder(Encoder):
    def encode(self, update, sender):
        self.last = update
        return Payload(update)


class ClassStateEncoder(Encoder):
    seen: ClassVar = np.zeros(40)

    def encode(self, update, sender):
        self.seen[:] += update
        return Payload(update)


class QueueRule(ThresholdRule):
    debts: ClassVar = []

    def allocate(self, demand):
        self.debts.append(1)
        return super().allocate(demand)


class GeneratorFading(Fading):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def draw(self, round, blocks):
        return self.rng.standard_normal((len(round.device_ids), len(blocks))) + 0j


@pytest.mark.parametrize(
    ("component", "attribute_name"),
    [
        ({"encoder": Hoarding()}, "residuals"),
        ({"encoder": InstanceStateEncoder()}, "last"),
        ({"encoder": ClassStateEncoder()}, "seen"),
        ({"power_rule": QueueRule()}, "debts"),
        ({"channel": Channel(GeneratorFading())}, "rng"),
    ],
)
def test_a_component_that_mutates_itself_is_rejected_with_the_remedy(component, attribute_name):
    with pytest.raises(ValueError, match=rf"state in itself \({attribute_name}\).*sender\.memory"):
        schemes.baa(**component).aggregate(UPDATES[0])


def test_a_cached_property_is_not_a_mutation():
    class Cached(Encoder):
        @cached_property
        def factor(self):
            return 2.0

        def encode(self, update, sender):
            return Payload(update, self.factor)

    np.testing.assert_allclose(
        schemes.ideal(encoder=Cached()).aggregate(UPDATES[0]).estimate, 2 * UPDATES[0].mean(axis=0)
    )


@pytest.mark.parametrize("entries", [300, 199_210, 3 * 2**18 + 5])
def test_a_probe_preserves_the_squared_norm_of_a_positive_vector_on_average(entries):
    vector = np.random.default_rng(0).exponential(size=entries).astype(np.float32) ** 2
    ratios = [np.sum(compute_probe(vector, 0, round) ** 2) / np.sum(vector**2) for round in range(150)]
    assert np.mean(ratios) == pytest.approx(1, abs=0.025) and np.std(ratios) < 0.105

"""The round on its own, with no Flower."""

import subprocess
import sys
from copy import deepcopy

import numpy as np
import pytest

from floa_flower import schemes
from floa_flower.parameters.classification import classify_tensors
from floa_flower.parameters.layout import Layout
from floa_flower.radio import Memory
from floa_flower.rounds.encoding import RoundEncoder
from floa_flower.rounds.round import run_round

MODEL = {"weight": np.zeros((5, 8), np.float32), "bias": np.zeros(8, np.float32)}
LAYOUT = Layout(MODEL, classify_tensors([MODEL]))
UPDATES, WEIGHTS = np.random.default_rng(0).standard_normal((4, 48), np.float32), [1, 2, 3, 4]


def test_an_ideal_round_subtracts_the_weighted_mean():
    result = run_round(schemes.ideal(), LAYOUT, [7, 3, 9, 1], UPDATES, WEIGHTS, seed=0, round_number=1, memory=Memory())
    np.testing.assert_allclose(LAYOUT.flatten(result.decoded.mean), -np.average(UPDATES, 0, WEIGHTS), atol=1e-6)


@pytest.mark.parametrize("name", schemes.__all__)
def test_an_array_of_updates_and_encoded_updates_give_the_schemes_own_result(name):
    scheme = getattr(schemes, name)(snr_db=10)
    encoded = [
        RoundEncoder(scheme.encoder, LAYOUT, 5, 1).encode_cohort(update[None], [device_id], {})[0]
        for device_id, update in enumerate(UPDATES)
    ]
    expected = scheme.aggregate(UPDATES, WEIGHTS, seed=5)
    for updates in (UPDATES, encoded):
        result = run_round(scheme, LAYOUT, range(4), updates, WEIGHTS, seed=5, round_number=1, memory=Memory())
        np.testing.assert_array_equal(LAYOUT.flatten(result.decoded.mean), -expected.estimate)
        assert (result.radio.energy_j, result.radio.symbols) == (expected.energy_j, expected.symbols)


@pytest.mark.parametrize("name", ["a_dsgd", "sketched"])
def test_the_state_is_explicit(name):
    def run_from(memory, round_number):
        scheme = getattr(schemes, name)()
        return run_round(scheme, LAYOUT, range(4), UPDATES, WEIGHTS, seed=0, round_number=round_number, memory=memory)

    memory = run_from(Memory(), 1).memory
    before = deepcopy(memory.flatten())
    first, again, without_memory = (run_from(state, 2).radio.estimate for state in (memory, memory, Memory()))
    np.testing.assert_equal((memory.flatten(), again), (before, first))
    assert (first != without_memory).any() and UPDATES.flags.writeable


def test_the_round_imports_neither_flower_nor_torch():
    code = "import sys, floa_flower.rounds.round; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "floa_flower.rounds.round" in modules and not {"flwr", "torch"} & set(modules)


def test_an_update_that_is_not_finite_is_rejected_alone():
    updates = np.vstack([UPDATES[:3], np.full(48, np.nan, np.float32)])
    result = run_round(schemes.ideal(), LAYOUT, [7, 3, 9, 1], updates, WEIGHTS, seed=0, round_number=1, memory=Memory())
    assert list(result.rejected) == [1]
    np.testing.assert_allclose(LAYOUT.flatten(result.decoded.mean), -np.average(UPDATES[:3], 0, WEIGHTS[:3]), atol=1e-6)


@pytest.mark.parametrize(("device_ids", "weights"), [([0, 0, 1, 2], WEIGHTS), (range(4), [1]), (range(3), WEIGHTS)])
def test_each_update_needs_a_weight_and_a_distinct_device_id(device_ids, weights):
    with pytest.raises(ValueError, match="one weight and one distinct device id"):
        run_round(schemes.ideal(), LAYOUT, device_ids, UPDATES, weights, seed=0, round_number=1, memory=Memory())

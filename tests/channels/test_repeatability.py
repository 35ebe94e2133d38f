"""A device's gains depend only on the seed, the round and its id, and drawing them changes no global state."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

from floa_flower.channels import Cdl, Tdl, UrbanMacro, UrbanMicro
from floa_flower.channels.ray_cache import generate_group_rays
from floa_flower.identity.fingerprint import compute_fingerprint
from floa_flower.radio import Channel, Round
from floa_flower.radio.memory import forbid_mutation

all_models = pytest.mark.parametrize("model", [Tdl, Cdl, UrbanMacro, UrbanMicro])

GLOBAL_STATE_PROGRAM = """
import sys
import numpy as np
from floa_flower import schemes
from floa_flower.channels import Cdl, Tdl, UrbanMacro
from floa_flower.radio import Channel, Round

channels = [Channel(model()) for model in (Tdl, Cdl, UrbanMacro)]
schemes.paa(channel=channels[-1], edge_snr_db=10)
assert not {"torch", "sionna"} & sys.modules.keys()

import torch
torch.manual_seed(1)
torch.set_num_threads(2)
state = torch.get_rng_state()
gains = [channel.draw(Round(4, 9, np.array([70, 3])), range(1)).gains for channel in channels]
assert torch.equal(torch.get_rng_state(), state) and torch.get_num_threads() == 2

from sionna.phy import config
state = config.torch_rng("cpu").get_state()
channels[-1].draw(Round(5, 1, np.array([0])), range(1))
assert torch.equal(config.torch_rng("cpu").get_state(), state) and config.seed is None
np.save(sys.argv[1], gains)
"""


def draw_gains(model, device_ids, seed=0, number=5, antennas=2):
    return (
        Channel(model(), subcarriers=4).draw(Round(seed, number, np.array(device_ids, int)), range(4), antennas).gains
    )


@all_models
def test_gains_do_not_depend_on_the_other_devices_on_earlier_rounds_or_on_the_cache(model):
    draw_gains(model, range(130), number=4)
    expected, selected_ids = draw_gains(model, range(130)), [129, 3, 64, 63]
    assert len(np.unique(expected)) == expected.size
    np.testing.assert_array_equal(draw_gains(model, range(130)), expected)
    generate_group_rays.cache_clear()
    np.testing.assert_array_equal(draw_gains(model, selected_ids), expected[selected_ids])
    np.testing.assert_allclose(draw_gains(model, [3], antennas=1), expected[[3], :, :1], rtol=1e-12)
    assert draw_gains(model, []).shape == (0, 4, 2)
    for other in (draw_gains(model, [3], seed=1), draw_gains(model, [3], number=6)):
        assert (other != expected[3]).all()


def test_a_new_process_gives_the_same_gains_imports_lazily_and_keeps_the_global_state(tmp_path):
    subprocess.run([sys.executable, "-c", GLOBAL_STATE_PROGRAM, tmp_path / "gains.npy"], check=True)
    round = Round(4, 9, np.array([70, 3]))
    expected = [Channel(model()).draw(round, range(1)).gains for model in (Tdl, Cdl, UrbanMacro)]
    np.testing.assert_array_equal(np.load(tmp_path / "gains.npy"), expected)


@all_models
def test_a_draw_changes_neither_the_fingerprint_nor_the_attributes_of_a_subclass(model):
    class CustomModel(model):
        pass

    for fading in (model(), CustomModel()):
        fingerprint = compute_fingerprint(fading)
        with forbid_mutation(Channel(fading)):
            fading.draw(Round(0, 1, np.arange(2)), range(1))
        assert compute_fingerprint(fading).matches(fingerprint)
    fingerprint = compute_fingerprint(model())
    assert compute_fingerprint(pickle.loads(pickle.dumps(model()))).matches(fingerprint)
    assert not compute_fingerprint(model(speed_m_per_s=2.0)).matches(fingerprint)

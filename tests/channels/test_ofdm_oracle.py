"""Sionna's time-domain OFDM chain as an oracle for the subcarrier and timing models of `Channel`."""

from dataclasses import dataclass

import numpy as np
import pytest

from floa_flower.channels import Tdl
from floa_flower.channels.sionna_runtime import import_tr38901
from floa_flower.radio import Channel, NoFading, Round

DEVICE_COUNT, SPACING_HZ, TAP_COUNT = 4, 15e3, 5
ROUND = Round(3, 1, np.arange(DEVICE_COUNT))
TAPS = ROUND.complex_normal("test taps", range(TAP_COUNT)) / np.sqrt(TAP_COUNT)


@dataclass(frozen=True, kw_only=True)
class SampleSpacedTaps(Tdl):
    """A model whose paths are `TAPS`, one sample apart, so that a time-domain filter represents it exactly."""

    subcarriers: int

    def _draw_paths(self, round, time_s, antennas):
        return TAPS[round.device_ids, :, None], np.arange(TAP_COUNT)[None] / (self.subcarriers * SPACING_HZ)


def run_ofdm_chain(symbols, taps, prefix_length, first_lag=0):
    """Send (devices, OFDM symbols, subcarriers) values through (devices, lags) taps, and return the received sum."""
    import_tr38901()
    import torch
    from sionna.phy.channel import ApplyTimeChannel
    from sionna.phy.ofdm import OFDMDemodulator, OFDMModulator

    settings = {"precision": "double", "device": "cpu"}
    samples = OFDMModulator(prefix_length, **settings)(torch.from_numpy(symbols)[None, :, None])
    sample_count, lag_count = samples.shape[-1], taps.shape[1]
    filters = torch.from_numpy(taps)[None, None, None, :, None, None].repeat(
        1, 1, 1, 1, 1, sample_count + lag_count - 1, 1
    )
    received = ApplyTimeChannel(sample_count, lag_count, **settings)(samples, filters)
    return OFDMDemodulator(symbols.shape[-1], first_lag, prefix_length, **settings)(received).numpy()[0, 0, 0]


def draw_symbols(subcarriers):
    return ROUND.complex_normal("test symbols", range(3 * subcarriers)).reshape(DEVICE_COUNT, 3, subcarriers)


def compute_model_sum(channel, symbols):
    """Return the sum under the model in which symbol s has the gain of block s."""
    gains = channel.draw(ROUND, range(symbols[0].size)).gains
    return np.sum(gains.reshape(symbols.shape) * symbols, axis=0)


@pytest.mark.parametrize("subcarriers", [16, 15])
def test_the_sum_on_each_subcarrier_is_exact_only_with_a_long_enough_prefix(subcarriers):
    symbols = draw_symbols(subcarriers)
    actual = compute_model_sum(Channel(SampleSpacedTaps(subcarriers=subcarriers), subcarriers=subcarriers), symbols)
    np.testing.assert_allclose(actual, run_ofdm_chain(symbols, TAPS, TAP_COUNT - 1), rtol=0, atol=1e-13)
    assert np.abs(actual - run_ofdm_chain(symbols, TAPS, TAP_COUNT - 2)).max() > 0.01


@pytest.mark.parametrize("subcarriers", [16, 15])
@pytest.mark.parametrize("has_multipath", [False, True])
def test_a_timing_offset_equals_a_delay_of_the_samples(subcarriers, has_multipath, monkeypatch):
    delays, max_delay, symbols = np.array([-2, 0, 1, 2]), 2, draw_symbols(subcarriers)
    # Only whole samples are exact in the time domain, so the uniform draws are replaced by those that give `delays`.
    draw_uniform, uniform = Round.uniform, (delays[:, None] / max_delay + 1) / 2
    monkeypatch.setattr(
        Round, "uniform", lambda *arguments: uniform if arguments[1] == "timing offset" else draw_uniform(*arguments)
    )
    fading = SampleSpacedTaps(subcarriers=subcarriers) if has_multipath else NoFading()
    actual = compute_model_sum(Channel(fading, subcarriers=subcarriers, timing_offset=max_delay), symbols)
    taps = TAPS if has_multipath else np.ones((DEVICE_COUNT, 1), complex)
    delayed_taps = np.array([np.pad(row, (max_delay + t, max_delay - t)) for row, t in zip(taps, delays, strict=True)])
    expected = run_ofdm_chain(symbols, delayed_taps, delayed_taps.shape[1] - 1, first_lag=-max_delay)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-13)

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from floa_flower.radio.misaligned import Lmmse, MaximumLikelihood, Packets, Timing
from floa_flower.radio.misaligned.timing import compute_samples
from tests.radio.misaligned import dense

SIZES = (st.integers(1, 7), st.integers(1, 25), st.integers(0, 2**16))


def draw_packets(devices, length, seed, noise_mw):
    rng = np.random.default_rng(seed)
    delays, gains = dense.draw_delays(rng, 2, devices), dense.draw_complex_normal(rng, 2, devices)
    packets = Packets(Timing.of(delays), gains, rng.uniform(0.1, 3, (2, devices)), np.full(2, noise_mw))
    mixing, precision = dense.build_sampling(delays[1], length)
    return (
        packets,
        dense.draw_complex_normal(rng, 2, length + 1, devices),
        mixing * np.tile(gains[1], length),
        precision,
    )


@given(*SIZES)
def test_samples_and_error_matrix_equal_the_dense_ones(devices, length, seed):
    rng = np.random.default_rng(seed)
    delays, symbols = dense.draw_delays(rng, 1, devices), dense.draw_complex_normal(rng, 1, length, devices)
    np.testing.assert_allclose(
        compute_samples(symbols).ravel()[:-1], dense.build_sampling(delays[0], length)[0] @ symbols.ravel()
    )
    expected = dense.compute_error_matrix(delays[0], length)
    np.testing.assert_allclose(Timing.of(delays).error_matrix(length)[0], expected, atol=1e-8 * expected.max())


@given(*SIZES)
def test_ml_equals_weighted_least_squares(devices, length, seed):
    packets, samples, mixing, precision = draw_packets(devices, length, seed, noise_mw=0.7)
    matched = mixing.conj().T * precision
    estimator = dense.build_sum_matrix(devices, length) @ np.linalg.solve(matched @ mixing, matched)
    reception = MaximumLikelihood().receive(samples, samples, packets)
    np.testing.assert_allclose(reception.estimate[1], estimator @ samples[1].ravel()[:-1], rtol=1e-6, atol=1e-7)
    assert reception.noise_error[1] == pytest.approx(0.7 * np.sum(np.abs(estimator) ** 2 / precision))


@given(*SIZES, st.sampled_from([1e-3, 1, 100]), st.booleans())
def test_lmmse_equals_its_dense_formula(devices, length, seed, noise_mw, unit_gain):
    packets, samples, mixing, precision = draw_packets(devices, length, seed, noise_mw)
    prior, summing = np.diag(np.tile(packets.variances[1], length)), dense.build_sum_matrix(devices, length)
    covariance = mixing @ prior @ mixing.conj().T + np.diag(noise_mw / precision)
    estimator = summing @ prior @ mixing.conj().T @ np.linalg.inv(covariance)
    if unit_gain:
        estimator /= np.trace(estimator @ mixing @ prior @ summing.T).real / np.trace(prior)
    reception = Lmmse(unit_gain).receive(samples, samples, packets)
    np.testing.assert_allclose(reception.estimate[1], estimator @ samples[1].ravel()[:-1], rtol=1e-6, atol=1e-8)
    assert reception.noise_error[1] == pytest.approx(noise_mw * np.sum(np.abs(estimator) ** 2 / precision))

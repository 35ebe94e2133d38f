"""The misaligned paper's formulas as printed, with dense matrices."""

import numpy as np


def draw_complex_normal(rng, *shape):
    return (rng.standard_normal(shape) + 1j * rng.standard_normal(shape)) / np.sqrt(2)


def draw_delays(rng, packets, devices):
    delays = np.sort(rng.uniform(0, 0.95, (packets, devices)))
    return delays - delays[:, :1]


def build_sampling(delays, length):
    """Return the sampling matrix P, and the precision of each sample."""
    devices = len(delays)
    sample, symbol = np.arange(devices * (length + 1) - 1)[:, None], np.arange(devices * length)
    return (symbol <= sample) & (sample < symbol + devices), np.diff([*delays, 1])[sample[:, 0] % devices]


def compute_error_matrix(delays, length):
    mixing, precision = build_sampling(delays, length)
    covariance = np.linalg.inv(mixing.T * precision @ mixing)
    return np.einsum("iaib->ab", covariance.reshape(length, len(delays), length, len(delays)))


def build_sum_matrix(devices, length):
    """Return the matrix V, which sums each symbol over the devices."""
    return np.kron(np.eye(length), np.ones(devices))

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from floa_flower import schemes
from floa_flower.radio import Encoder, Levels, MagnitudeScaledSigns, Payload, RotatedSigns
from floa_flower.radio.encoders.rotation import Rotation
from floa_flower.radio.signals import Signals


def encode_and_decode(encoder, rows, seed=0):
    return schemes.ideal(encoder=encoder).aggregate(rows, seed=seed).estimate


def test_zeros_get_independent_random_signs_per_device():
    rows = np.zeros((2, 40_000))
    rows[:, 0] = 40_000
    assert (encode_and_decode(MagnitudeScaledSigns("positive"), rows) == 1).all()
    _, counts = np.unique(encode_and_decode(MagnitudeScaledSigns(), rows), return_counts=True)
    np.testing.assert_allclose(counts / 40_000, [0.25, 0.5, 0.25], atol=0.01)


@given(st.integers(1, 20), st.integers(1, 300), st.integers(1, 4))
@example(131, 33_001, 1)
@example(3, 40_003, 3)
def test_packed_sums_equal_dense_sums(devices, entries, period):
    rng = np.random.default_rng(entries)
    positive, gains = rng.random((devices, entries)) < 0.5, rng.standard_normal((2, devices, period))
    signals = Signals([Payload.signs(row, 1) for row in positive], float)
    dense = np.einsum("sde,de->se", gains[:, :, np.arange(entries) % period], 2.0 * positive - 1)
    np.testing.assert_allclose(np.hstack([totals for _, totals in signals.superpose(gains)]), dense, atol=1e-12)
    np.testing.assert_allclose(signals.moments[0], 2 * positive.mean(axis=1) - 1, atol=1e-12)


@given(st.integers(1, 3000))
@example(199_210)
@example(1_000_003)
def test_the_rotation_is_orthogonal(entries):
    rng = np.random.default_rng(entries)
    rotation, (first, second) = Rotation(entries, rng), rng.standard_normal((2, entries))
    assert rotation.apply(first) @ rotation.apply(second) == pytest.approx(first @ second, abs=1e-7)
    np.testing.assert_allclose(rotation.invert(rotation.apply(first)), first, atol=1e-12)


@pytest.mark.parametrize("entries", [4_097, 300_000])
def test_rotated_signs_have_the_gaussian_error_and_no_bias_on_uneven_layers(entries):
    rng = np.random.default_rng(0)
    update = rng.laplace(size=entries) * np.where(np.arange(entries) > 0.95 * entries, 30, 1)
    draws = np.array([encode_and_decode(RotatedSigns(), update[None], seed) for seed in range(30)])
    assert np.mean((draws - update) ** 2) / np.mean(update**2) == pytest.approx(np.pi / 2 - 1, rel=0.05)
    assert np.mean((draws.mean(axis=0) - update) ** 2) / np.mean(update**2) < 1.2 * (np.pi / 2 - 1) / 30


@pytest.mark.parametrize("entries", [3, 101, 70_001])
def test_the_rotation_spreads_the_last_entry_of_an_odd_length(entries):
    spike = np.eye(1, entries, entries - 1)[0]
    assert np.abs(Rotation(entries, np.random.default_rng(0)).apply(spike)).max() == pytest.approx(entries**-0.5)


@dataclass(frozen=True)
class Fixed(Encoder):
    payload: object

    def encode(self, update, sender):
        return self.payload(update, sender)


def test_a_uint8_payload_is_values():
    encoder = Fixed(lambda update, _: Payload(update.astype(np.uint8), 0.5))
    np.testing.assert_array_equal(encode_and_decode(encoder, [[2, 200, 0], [4, 100, 8]]), [1.5, 75, 2])


@pytest.mark.parametrize(
    ("payload", "expected_message"),
    [
        (lambda update, _: update, "must return a Payload"),
        (lambda update, _: Payload(update * np.nan), "not finite"),
        (lambda update, _: Payload(update + 1j), "complex"),
        (lambda update, _: Payload(update[:2]), "decode must return the update's 3"),
        (lambda update, sender: Payload(update[: 1 + sender.device_id]), "got 1 values and 2 values"),
        (lambda update, _: Payload.integers(update * 9, 1, largest=3), "from -3 to 3"),
        (lambda update, _: Payload.signs(np.sign(update), 1), "booleans"),
        (lambda update, _: Payload(np.negative(update, out=update)), "read-only"),
    ],
)
def test_an_invalid_payload_raises_a_descriptive_error(payload, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        encode_and_decode(Fixed(payload), np.ones((2, 3)))


@pytest.mark.parametrize("levels", [1, 4, 300])
def test_qsgd_is_unbiased_with_the_error_of_its_closed_form(levels):
    update = np.random.default_rng(0).standard_normal(400)
    draws = np.array([encode_and_decode(Levels(levels), update[None], seed) for seed in range(400)])
    step = np.linalg.norm(update) / levels
    fractions = np.abs(update) / step % 1
    expected = step**2 * np.sum(fractions * (1 - fractions))
    assert np.sum((draws - update) ** 2, axis=1).mean() == pytest.approx(expected, rel=0.05)
    assert np.sum((draws.mean(axis=0) - update) ** 2) < 1.3 * expected / 400


def test_batch_encoding_equals_row_encoding_and_calls_an_override():
    @dataclass(frozen=True)
    class Doubled(MagnitudeScaledSigns):
        def encode(self, update, sender):
            return super().encode(2 * update, sender)

    updates = np.random.default_rng(0).integers(-2, 3, (30, 77)).astype(np.float32)
    np.testing.assert_array_equal(
        encode_and_decode(Doubled(), updates), 2 * encode_and_decode(MagnitudeScaledSigns(), updates)
    )

"""The radio on updates that are not NumPy arrays. tests/test_every_scheme.py covers each recipe's defaults."""

import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest

from floa_flower import schemes
from floa_flower.radio import (
    AlignedUplink,
    Analog,
    Channel,
    Interleaved,
    Levels,
    MagnitudeScaledSigns,
    Memory,
    Payload,
    RotatedSigns,
    Scheme,
    Sender,
    Signals,
    Sketch,
    SparseProjection,
    Transmission,
    Uplink,
    arrays,
)
from floa_flower.radio.arrays import get_namespace, is_device_array, to_numpy
from floa_flower.radio.encoders import encode_updates
from floa_flower.radio.encoders.sparse import select_largest
from floa_flower.radio.error_measurement import compute_probe
from floa_flower.radio.memory import copy_arrays
from floa_flower.radio.misaligned import MaximumLikelihood, MisalignedUplink
from floa_flower.radio.payload import CHUNK_SIZE, NotFiniteError, compute_row_max_abs
from tests.radio import test_roles as roles
from tests.radio.devices import (
    all_libraries,
    assert_same_result,
    assert_same_rounds,
    keep_tensors_in_torch,
    record_transfers,
    to_strict,
    to_torch,
)
from tests.radio.parts import TopK

ENCODERS = [
    *(Analog(), Interleaved(), Levels(), Levels(300), MagnitudeScaledSigns(), MagnitudeScaledSigns("positive")),
    *(RotatedSigns(), Sketch(4), Sketch(4, signs=False), SparseProjection(iterations=2)),
]
each_encoder = pytest.mark.parametrize("encoder", ENCODERS, ids=repr)


@pytest.fixture(autouse=True)
def use_torch_namespace(monkeypatch):
    keep_tensors_in_torch(monkeypatch)


def draw_updates(devices, entries, dtype=np.float64):
    rng = np.random.default_rng(0)
    return (rng.standard_normal((devices, entries)) * (rng.random((devices, entries)) < 0.9)).astype(dtype)


def build_senders(updates):
    return [Sender(0, 1, device, updates.shape[1]) for device in range(updates.shape[0])]


@each_encoder
@pytest.mark.parametrize("shape", [(9, 1), (9, 77), (9, 1000), (30, 10_001), (3, 70_000)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_payload_does_not_depend_on_its_batch(encoder, shape, dtype):
    updates = draw_updates(*shape, dtype)
    batch_senders, row_senders = build_senders(updates), build_senders(updates)
    for _ in range(2):
        payloads = encode_updates(encoder, updates, batch_senders)
        for update, payload, sender in zip(updates, payloads, row_senders, strict=True):
            expected = encoder.encode(update.copy(), sender)
            np.testing.assert_array_equal(payload.values, expected.values, strict=True)
            assert payload.scale == expected.scale


@all_libraries
@each_encoder
@pytest.mark.parametrize("shape", [(1, 1), (3, 2), (11, 1301)])
def test_every_encoder_gives_numpys_result_in_small_tiles(upload, encoder, shape, monkeypatch):
    monkeypatch.setattr(arrays, "DEVICE_TILE_SIZE", 2**12)
    weights = np.arange(shape[0]) % 3 != 1  # The participants are not adjacent rows.
    assert_same_rounds(schemes.digital(encoder=encoder), draw_updates(*shape), upload, weights)


@all_libraries
@each_encoder
def test_float32_payloads_stay_on_the_device(upload, encoder):
    updates = draw_updates(3, 1001, np.float32)
    rows, senders = upload(updates), build_senders(updates)
    payloads = [*encode_updates(encoder, rows[:2, :], senders[:2]), encoder.encode(rows[2, :], senders[2])]
    for payload, expected in zip(payloads, encode_updates(encoder, updates, build_senders(updates)), strict=True):
        assert get_namespace(payload.values) is get_namespace(rows) and payload.values.device == rows.device
        np.testing.assert_allclose(to_numpy(payload.values), expected.values, atol=1e-5, strict=True)
        assert (payload.kind_and_length, payload.bits) == (expected.kind_and_length, expected.bits)
        assert payload.scale == pytest.approx(expected.scale, rel=1e-5)


@all_libraries
@pytest.mark.parametrize("tile_size", [CHUNK_SIZE, 2**26])
@pytest.mark.parametrize("name", ["paa", "rotated", "baa", "fsk_vote"])
def test_updates_of_several_chunks_use_numpys_random_draws(upload, name, tile_size, monkeypatch):
    monkeypatch.setattr(arrays, "DEVICE_TILE_SIZE", tile_size)
    updates = draw_updates(2, 2 * CHUNK_SIZE + 301)
    updates[0, :CHUNK_SIZE] = 1  # A chunk without zeros draws no random signs.
    scheme = getattr(schemes, name)()
    assert_same_result(scheme.aggregate(upload(updates)), scheme.aggregate(updates))


@all_libraries
@pytest.mark.parametrize("name", ["paa", "baa", "fsk_vote"])
def test_subcarriers_give_numpys_result(upload, name):
    scheme = getattr(schemes, name)(channel=Channel(subcarriers=7))
    assert_same_rounds(scheme, draw_updates(3, 40_001), upload)


@all_libraries
@pytest.mark.parametrize("name", ["aligned_ml", "joint_lmmse"])
def test_a_device_batch_of_several_transceiver_designs_gives_numpys_result(upload, name, monkeypatch):
    monkeypatch.setattr("floa_flower.radio.misaligned.link._DESIGN_SAMPLES", 2000)
    monkeypatch.setattr(arrays, "CACHE_TILE_SIZE", 2**12)
    assert_same_rounds(getattr(schemes, name)(), draw_updates(3, 3001), upload, tolerance=1e-5)


@all_libraries
def test_a_residual_stays_on_the_device_and_resumes_from_numpy(upload):
    scheme, updates = schemes.a_dsgd(), draw_updates(4, 500)
    memory = scheme.aggregate(upload(updates)).memory
    residual = memory.devices[0]["residual"]
    assert is_device_array(residual) and copy_arrays(memory.devices[0])["residual"] is residual
    if upload is to_torch:
        assert residual.untyped_storage().nbytes() == residual.nbytes
    expected = scheme.aggregate(upload(updates), round=2, memory=memory)
    assert_same_result(scheme.aggregate(upload(updates), round=2, memory=Memory.from_flat(memory.flatten())), expected)
    assert_same_result(scheme.aggregate(updates, round=2, memory=memory), expected)


@all_libraries
def test_ties_keep_the_lowest_indices_in_each_row(upload):
    rows = upload([[1.0, -1, 3, 1], [4, 1, 2, 3], [0, 0, 5, 0], [2, 2, 2, 2]])
    assert to_numpy(select_largest(rows, 2)).tolist() == [[1, 0, 3, 0], [4, 0, 0, 3], [0, 0, 5, 0], [2, 2, 0, 0]]


@pytest.mark.parametrize("upload", [np.array, to_strict, to_torch])
@pytest.mark.parametrize("entries", [5, 256, 1000, 2 * CHUNK_SIZE + 300])
def test_a_batch_of_probes_equals_each_rows_probe(upload, entries):
    updates = draw_updates(3, entries)
    expected = np.array([compute_probe(update, 1, 2) for update in updates])
    tolerance = 0 if upload is np.array else 1e-10
    np.testing.assert_allclose(compute_probe(upload(updates), 1, 2), expected, rtol=0, atol=tolerance, strict=True)


@pytest.mark.parametrize("upload", [np.array, to_strict, to_torch])
def test_a_row_that_is_not_finite_is_reported(upload):
    rows = upload([[1, -3, 2], [1, np.nan, 2], [0, -np.inf, 1], [0, 0, 0]])
    np.testing.assert_array_equal(compute_row_max_abs(rows), [3, np.nan, np.inf, 0])
    with pytest.raises(NotFiniteError, match="device 1: "):
        schemes.ideal().aggregate(rows)


@all_libraries
def test_integer_updates_are_promoted_and_complex_updates_are_refused(upload):
    for dtype in (bool, np.int8, np.int64):
        updates = np.array([[1, 0, 1], [0, 0, 1]], dtype)
        assert_same_result(schemes.ideal().aggregate(upload(updates)), schemes.ideal().aggregate(updates))
    with pytest.raises(ValueError, match="updates must be a real"):
        schemes.ideal().aggregate(upload([[1j]]))


@all_libraries
def test_signals_sum_payloads_of_any_origin_and_order(upload):
    updates = draw_updates(5, 100)
    first, second, third, fourth, _ = encode_updates(Analog(), upload(updates), build_senders(updates))
    fourth.values = -fourth.values
    signals = Signals([Payload(updates[4]), third, first, replace(second, scale=2.0), fourth], float)
    values = updates[[4, 2, 0, 1, 3]] * np.array([1, 1, 1, 1, -1])[:, None]
    np.testing.assert_allclose(signals.weighted_sum(np.ones(5)), signals.scales @ values, atol=1e-12)
    np.testing.assert_allclose(signals.moments, [values.mean(axis=1), values.var(axis=1)])
    np.testing.assert_array_equal(
        signals.tile(slice(None, None, -2), 98, 3, float), np.pad(values[::-2, 98:], ((0, 0), (0, 1)))
    )


def require_numpy(*values):
    assert all(type(value) is np.ndarray for value in values)


@dataclass(frozen=True)
class RowOverride(SparseProjection):
    def encode(self, update, sender):
        require_numpy(update, *sender.memory.values())
        assert not update.flags.writeable
        return super().encode(update, sender)


@dataclass(frozen=True)
class BatchOverride(SparseProjection):
    def encode_rows(self, updates, senders):
        require_numpy(updates, *senders[0].memory.values())
        assert not updates.flags.writeable
        return super().encode_rows(updates, senders)


class ReadingUplink(Uplink):
    def transmit(self, signals, weights, round):
        tile = signals.tile(slice(None), 0, signals.entries, float)
        _, totals = next(signals.superpose(weights[None, :, None]))
        require_numpy(tile, totals, signals.moments, signals.nonzero, *(payload.values for payload in signals.payloads))
        round.memory["first"] = signals.payloads[0].values
        return Transmission(weights * signals.scales @ tile, signals.nonzero, signals.entries, np.ones(len(signals)))


class ReceiverOverride(MaximumLikelihood):
    def receive(self, samples, noiseless, packets):
        require_numpy(samples, noiseless)
        return super().receive(samples, noiseless, packets)


LINK = roles.build_link(noise_mw=1)
CUSTOM_SCHEMES = {
    "encoder": schemes.baa(encoder=TopK()),
    "encode": schemes.baa(encoder=RowOverride()),
    "encode_rows": schemes.baa(encoder=BatchOverride()),
    "aligned": Scheme(
        Analog(), AlignedUplink(roles.WeightedAlignment(), roles.InversionRule(), roles.HalvingDetector(), link=LINK)
    ),
    "uplink": Scheme(Analog(), ReadingUplink()),
    "uplink_of_signs": Scheme(MagnitudeScaledSigns(), ReadingUplink()),
    "receiver": Scheme(Analog(), MisalignedUplink(roles.EqualGainTransceiver(2), roles.LastSliceReceiver(), link=LINK)),
    "receive": Scheme(Analog(), MisalignedUplink(roles.EqualGainTransceiver(2), ReceiverOverride(), link=LINK)),
}


@all_libraries
@pytest.mark.parametrize("name", CUSTOM_SCHEMES)
def test_a_numpy_component_works_with_device_updates(upload, name):
    assert_same_rounds(CUSTOM_SCHEMES[name], draw_updates(4, 1201), upload)


@all_libraries
@pytest.mark.parametrize("encoder", [RowOverride(), BatchOverride()], ids=["encode", "encode_rows"])
def test_a_numpy_encoder_receives_device_memory_as_numpy(upload, encoder, monkeypatch):
    updates = upload(draw_updates(4, 500))
    memory = schemes.baa(encoder=SparseProjection()).aggregate(updates).memory
    sizes = record_transfers(monkeypatch)
    schemes.baa(encoder=encoder).aggregate(updates, round=2, memory=memory)
    assert max(sizes) == 4 * 500


def test_a_cpu_tensor_is_aggregated_by_numpy(monkeypatch):
    monkeypatch.undo()
    scheme, updates = schemes.a_dsgd(), draw_updates(4, 500, np.float32)
    result = scheme.aggregate(to_torch(updates))
    np.testing.assert_array_equal(result.estimate, scheme.aggregate(updates).estimate)
    require_numpy(result.memory.devices[0]["residual"])


def test_the_radio_imports_no_torch():
    code = (
        "import sys; from floa_flower import schemes; schemes.paa().aggregate([[1]]); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)

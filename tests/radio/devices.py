"""Array libraries that stand in for an accelerator."""

import array_api_strict
import numpy as np
import pytest

from floa_flower.radio import arrays, scheme

STRICT_DEVICE = array_api_strict.Device("device1")  # Its arrays refuse conversion to NumPy.


def to_strict(values):
    return array_api_strict.asarray(np.array(values), device=STRICT_DEVICE)


def to_torch(values):
    return pytest.importorskip("torch").from_numpy(np.array(values))


def keep_tensors_in_torch(monkeypatch):
    """Make `Scheme.aggregate` treat a CPU tensor as it treats a CUDA tensor."""
    monkeypatch.setattr(scheme, "to_working_array", lambda values: values)


def record_transfers(monkeypatch):
    """Return a list that receives the number of elements of each transfer to the host."""
    sizes, transfer = [], arrays._transfer_to_host

    def transfer_and_record(array):
        result = transfer(array)
        sizes.append(result.size)
        return result

    monkeypatch.setattr(arrays, "_transfer_to_host", transfer_and_record)
    return sizes


all_libraries = pytest.mark.parametrize("upload", [to_strict, to_torch], ids=["strict", "torch"])


def assert_same_result(result, expected, tolerance=1e-9):
    assert type(result.estimate) is np.ndarray and result.estimate.dtype == expected.estimate.dtype
    np.testing.assert_allclose(result.estimate, expected.estimate, atol=tolerance * np.abs(expected.estimate).max())
    np.testing.assert_allclose(result.device_energy_j, expected.device_energy_j, rtol=tolerance)
    assert result.to_row() == pytest.approx(expected.to_row(), rel=tolerance, abs=tolerance**2, nan_ok=True)
    memory, expected_memory = result.memory.flatten(), expected.memory.flatten()
    assert memory.keys() == expected_memory.keys()
    for key, array in expected_memory.items():
        np.testing.assert_allclose(memory[key], array, atol=tolerance * np.abs(array).max(initial=0))


def assert_same_rounds(scheme, updates, upload, weights=None, tolerance=1e-9):
    """Compare two rounds with memory on a device and on NumPy, and return the device's last result."""
    memory = expected_memory = None
    for number, rows in enumerate((updates, updates[::-1]), 1):
        device_rows = upload(rows)
        result = scheme.aggregate(device_rows, weights, round=number, memory=memory)
        expected = scheme.aggregate(rows, weights, round=number, memory=expected_memory)
        assert_same_result(result, expected, tolerance)
        np.testing.assert_array_equal(arrays.to_numpy(device_rows), rows)
        memory, expected_memory = result.memory, expected.memory
    return result

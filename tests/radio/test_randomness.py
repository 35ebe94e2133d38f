import numpy as np
import pytest

from floa_flower.radio.randomness import draw_normals_concurrently


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("entries", [1, 1_000, 40_000, 2**18, 600_001])
def test_concurrent_noise_equals_one_sequential_draw(entries, dtype):
    with draw_normals_concurrently(np.zeros(entries, dtype), np.random.default_rng(7)) as wait_for_span:
        spans = [wait_for_span(slice(start, start + 100_000)).copy() for start in range(0, entries, 100_000)]
    assert np.array_equal(np.concatenate(spans), np.random.default_rng(7).standard_normal(entries, dtype))

import numpy as np
import pytest
from numba import njit

from mobility.kernels.simd import (
    compute_less_mask,
    fill_vector,
    load_vector,
    select_if_less,
    store_vector,
    sum_lanes,
    take_minimum,
)

LANE_COUNT = 64


@njit
def apply_operations(floats, integers, out):
    left, right = load_vector(floats, 3, LANE_COUNT), load_vector(integers, 1, LANE_COUNT)
    total = fill_vector(2, LANE_COUNT)
    total += left * right + 0.5
    store_vector(out, 0, total)
    store_vector(out, LANE_COUNT, take_minimum(left * 2, right))
    store_vector(out, 2 * LANE_COUNT, select_if_less(left, 0, right, np.inf))
    return compute_less_mask(left, right), sum_lanes(left)


def test_vector_operations_match_numpy_at_unaligned_indices():
    rng = np.random.default_rng(0)
    floats, integers = rng.normal(0, 50, 67).astype(np.float32), rng.integers(-128, 128, 65, np.int8)
    left, right, out = floats[3:], integers[1:], np.zeros((3, LANE_COUNT), np.float32)
    mask, total = apply_operations(floats, integers, out)
    expected = [2.5 + left * right, np.minimum(2 * left, right), np.where(left < 0, right, np.inf)]
    np.testing.assert_allclose(out, expected, rtol=1e-5)
    assert [bool(mask >> lane & 1) for lane in range(LANE_COUNT)] == (left < right).tolist()
    assert total == pytest.approx(left.sum(), abs=1e-3)


@njit
def relax_integers(values, cost):
    new, old = load_vector(values, 1, 16) + cost, load_vector(values, 17, 16)
    store_vector(values, 17, take_minimum(new, old))
    return compute_less_mask(new, old)


def test_int64_operations_are_exact_and_store_without_a_mask():
    values = (1 << 61) + np.random.default_rng(0).integers(8, size=33)
    new, old = values[1:17] + 1, values[17:].copy()
    mask = relax_integers(values, 1)
    np.testing.assert_array_equal(values[17:], np.minimum(new, old))
    assert [bool(mask >> lane & 1) for lane in range(16)] == (new < old).tolist()
    assert "maskmov" not in relax_integers.inspect_asm(relax_integers.signatures[0])

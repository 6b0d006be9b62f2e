import numba
import numpy as np
import pytest

from macsplat_ns.lane_kernels import (
    WIDTH,
    approximate_log2,
    gather,
    load,
    multiply_add,
    pack_mask,
    reduce_sums,
    repeated,
    store,
    transpose_rows,
)


@numba.njit(fastmath=True)
def along_second_row(grid, places):
    found = np.empty(WIDTH, np.float32)
    store(found, 0, gather(grid, repeated(1), load(places, 0)))
    return found


def test_a_point_outside_a_grid_reads_its_nearest_cell():
    grid = np.arange(24, dtype=np.float32).reshape(3, 8)[:, ::2]
    places = np.resize(np.float32([-3e9, -0.5, 0.9, 1, 3.9, 4, 3e9, np.nan]), WIDTH)
    found = along_second_row(grid, places)
    assert found[:7].tolist() == [8, 8, 8, 10, 14, 14, 14] and found[7] in grid[1]


@pytest.mark.parametrize("places", [np.zeros(WIDTH), np.zeros(2 * WIDTH, np.float32)[::2]])
def test_lanes_are_not_loaded_from_an_array_of_another_layout(places):
    with pytest.raises(numba.TypingError):
        along_second_row(np.zeros((2, 2), np.float32), places)


@numba.njit(fastmath=True)
def apply_intrinsics(rows):
    results = np.empty((3, WIDTH), np.float32)
    first = load(rows, 0)
    second = load(rows, 1)
    third = load(rows, 2)
    store(results, 0, approximate_log2(first))
    store(results, 1, multiply_add(first, second, third))
    store(results, 2, reduce_sums((first, second, third)))
    return results, pack_mask(second > third)


@pytest.fixture
def rows():
    return np.random.default_rng(0).uniform(0.5, 2, (3, WIDTH)).astype(np.float32)


def test_approximate_log2_is_a_tight_upper_bound(rows):
    for values in np.geomspace(1e-20, 1e20, 200 * WIDTH, dtype=np.float32).reshape(-1, WIDTH):
        rows[0] = values
        errors = apply_intrinsics(rows)[0][0] - np.log2(values)
        assert 0 <= errors.min() <= errors.max() <= 0.09


def test_multiply_add_reduce_sums_and_pack_mask_equal_numpy(rows):
    results, bits = apply_intrinsics(rows)
    np.testing.assert_allclose(results[1], rows[0] * rows[1] + rows[2], rtol=1e-6)
    np.testing.assert_allclose(results[2], np.pad(rows.sum(1), (0, WIDTH - 3)), rtol=1e-6)
    assert bits == sum(1 << int(lane) for lane in np.flatnonzero(rows[1] > rows[2]))


def test_transpose_rows_changes_only_its_16_rows():
    table = np.arange(20 * WIDTH, dtype=np.float32).reshape(20, WIDTH)
    expected = np.vstack([table[:3], table[3:19].T, table[19:]])
    numba.njit(lambda array: transpose_rows(array, 3))(table)
    np.testing.assert_array_equal(table, expected)

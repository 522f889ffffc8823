"""The nonzero family, against NumPy."""

import numpy as np
import pytest

import cukern as ck
from cukern._skeletons.select import TILE
from tests.support.accuracy import assert_identical
from tests.support.arrays import (
    LAYOUTS,
    NUMBERS,
    bfloat16,
    laid_out,
    name_of,
    random,
    special_values,
)
from tests.support.errors import assert_refused
from tests.support.kinds import Count, Search
from tests.support.plans import first_width

SEARCHES = ["nonzero", "argwhere", "flatnonzero"]
each_search = pytest.mark.parametrize("name", SEARCHES)


def check(device, name, x, **options):
    Search(name).check(device, {"x": x, **options})


def check_count(device, x, axis=None, **options):
    Count("count_nonzero").check(device, {"x": x, "axis": axis, **options})


@each_search
@pytest.mark.parametrize("density", [0, 1e-4, 0.03, 0.5, 0.97, 1])
@pytest.mark.parametrize("shape", [(1000,), (3 * TILE + 5,), (257, 300), (30, 41, 70)], ids=str)
def test_any_density(device, rng, name, shape, density):
    check(device, name, rng.random(shape) < density)


@pytest.mark.parametrize("size", [1, 7, 8, 31, 32, 33, TILE - 1, TILE, TILE + 1, 2 * TILE])
def test_the_ends_of_words_and_tiles(device, size):
    check(device, "flatnonzero", np.ones(size, bool))
    check(device, "flatnonzero", np.arange(size) == size - 1)


@pytest.mark.parametrize("dtype", [bool, np.float16, np.complex128], ids=name_of)
@pytest.mark.parametrize("shape", [(9, 64, 64), (3, 17, 701), (41, 13, 67), (700, 16, 3)], ids=str)
@pytest.mark.parametrize("order", [(0, 2, 1), (2, 1, 0), (1, 2, 0)], ids=str)
def test_axes_in_another_order_in_memory(device, rng, order, shape, dtype):
    x = laid_out((rng.random(shape) < 0.5).astype(dtype), order=order)

    check(device, "flatnonzero", x)


@pytest.mark.parametrize("count", [TILE // 16 - 1, TILE // 16, TILE // 16 + 1])
@pytest.mark.parametrize("size", [None, 5, TILE // 16 + 3])
def test_tiles_on_both_sides_of_being_listed(device, rng, count, size):
    scattered, bunched = rng.permutation(TILE) < count, np.arange(TILE) >= TILE - count

    check(device, "flatnonzero", np.concatenate([scattered, bunched]), size=size)


def test_full_tiles_between_empty_ones(device):
    check(device, "flatnonzero", np.arange(5 * TILE) // TILE % 2 == 1)


def test_more_tiles_than_the_scan_has_threads(device, rng):
    x = np.zeros(1030 * TILE, bool)
    x[rng.integers(0, x.size, 5000)] = x[-1] = True

    check(device, "flatnonzero", x)


@pytest.mark.parametrize("dtype", NUMBERS, ids=name_of)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_special_values_of_every_dtype(device, rng, dtype):
    x = rng.choice(special_values(dtype), 2001)

    check(device, "flatnonzero", x)
    check_count(device, x)


@pytest.mark.parametrize(
    "x",
    [np.float32([1e-45, -0.0, np.nan]), np.float16([1, 0, 2]), np.array([1, 0, 2], bfloat16)],
    ids=lambda x: x.dtype.name,
)
def test_subnormals_and_nan_count_and_negative_zero_does_not(device, x):
    assert device.get(ck.count_nonzero(device.put(x))) == 2


def test_a_bool_is_true_whatever_its_nonzero_byte(device):
    raw = np.resize(np.uint8([0, 1, 2, 0, 128, 255, 0]), 2001)
    x = device.put(raw).view(bool)

    assert_identical(device.get(ck.flatnonzero(x)), np.flatnonzero(raw))
    assert device.get(ck.count_nonzero(x)) == np.count_nonzero(raw)


@pytest.mark.parametrize("dtype", [bool, np.float32], ids=name_of)
@pytest.mark.parametrize("lay", LAYOUTS, ids=name_of)
def test_any_layout_is_searched_in_c_order(device, rng, lay, dtype):
    x = lay(random(rng, (131, 301), bool).astype(dtype))

    check(device, "argwhere", x)
    check_count(device, x)


def test_broadcast_input(device, rng):
    for shape in ((301,), (131, 1)):
        x = np.broadcast_to(random(rng, shape, bool), (131, 301))

        check(device, "argwhere", x)
        check_count(device, x)


@each_search
@pytest.mark.parametrize("size", [None, 3])
@pytest.mark.parametrize("shape", [(0,), (0, 2), (2, 0), (3, 2)], ids=str)
def test_nothing_to_find(device, name, shape, size):
    check(device, name, np.zeros(shape, bool), size=size)


@pytest.mark.parametrize("value", [False, True])
def test_0d_input(device, value):
    check(device, "argwhere", np.array(value))
    check(device, "argwhere", np.array(value), size=2)
    check(device, "flatnonzero", np.array(value))
    check_count(device, np.array(value))
    with pytest.raises(ValueError, match="x is 0-d"):
        ck.nonzero(device.put(np.array(value)))


@each_search
@pytest.mark.parametrize("shape", [(9, 11), (257, 300)], ids=str)
def test_size_cuts_or_fills_and_the_count_is_true(device, rng, name, shape):
    x = random(rng, shape, bool)
    total = int(x.sum())

    for size in (None, 0, 1, total - 1, total, total + 1, total + 30_000):
        check(device, name, x, size=size, fill_value=-7, return_count=True)


def test_nonzero_gives_a_tuple_even_of_one_axis_and_the_count_comes_beside_it(device):
    x = device.put(np.array([0, 3, 4]))

    (plain,), ((counted,), count) = ck.nonzero(x), ck.nonzero(x, return_count=True)

    assert [device.get(each).tolist() for each in (plain, counted, count)] == [[1, 2], [1, 2], 2]


@each_search
@pytest.mark.parametrize("dtype", [np.int32, np.uint32], ids=name_of)
def test_32_bit_indices(device, rng, name, dtype):
    x = random(rng, (7, 5, 30), bool)

    check(device, name, x, dtype=dtype)
    check(device, name, x, dtype=dtype, size=x.size)  # -1 fills uint32 with its maximum.


def test_a_dtype_that_cannot_hold_an_index_is_refused(device):
    x = device.xp.broadcast_to(device.put(np.False_), (2**16, 2**15 + 1))

    with pytest.raises(OverflowError, match="dtype is int32, but indices reach 2147549183"):
        ck.flatnonzero(x, dtype=np.int32)


def test_more_elements_than_the_tiles_can_count_are_refused(device):
    x = device.xp.broadcast_to(device.put(np.False_), (2**20, 2**19))

    with pytest.raises(ValueError, match="x has 549755813888 elements; expected at most"):
        ck.argwhere(x)


@pytest.mark.parametrize("axis", [None, 0, 1, -1, (0, 2), (2, 1), (0, 1, 2), ()], ids=str)
@pytest.mark.parametrize("order", "CF")
def test_counts_along_any_axes(device, rng, axis, order):
    x = np.array(random(rng, (5, 70, 33), bool), order=order)

    check_count(device, x, axis)
    check_count(device, x, axis, keepdims=True)


@pytest.mark.parametrize("scope", ["Warp", "Block", "Grid"])
def test_counts_along_and_across_rows_of_any_length(device, rng, scope):
    width = first_width(scope, 1, cluster_blocks=1) + 1
    height = first_width(scope, 1, rows_across=4 if scope == "Warp" else 100)

    for density in (0.5, 1):
        check_count(device, rng.random((3, width)) < density, 1)
        check_count(device, rng.random((height, 4 if scope == "Warp" else 100)) < density, 0)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_counts_of_empty_arrays(device, axis):
    check_count(device, np.zeros((0, 3), bool), axis)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"size": -1}, ValueError, "size is -1; expected 0 or more"),
        ({"size": 1.0}, TypeError, "size is 1.0; expected an integer"),
        ({"size": True}, TypeError, "size is True"),
        ({"size": 2**63}, ValueError, "size is 9223372036854775808"),
        ({"fill_value": 0.5}, TypeError, "fill_value is 0.5"),
        ({"fill_value": 2**31, "dtype": np.int32}, OverflowError, "does not fit int32"),
        ({"fill_value": -2, "dtype": np.uint32}, OverflowError, "does not fit uint32"),
        ({"dtype": np.int16}, TypeError, "dtype is int16; expected int64, int32 or uint32"),
    ],
    ids=str,
)
def test_bad_options_are_refused(device, options, error, message):
    x = device.put(np.ones(4, bool))

    assert_refused(error, message, lambda: ck.nonzero(x, **options), lambda: ck.nonzero(x, size=1))


@pytest.mark.parametrize(
    "axis, error", [(2, np.exceptions.AxisError), ((0, 0), ValueError), (1.0, TypeError)]
)
def test_a_bad_axis_is_refused(device, axis, error):
    x = device.put(np.ones((2, 2), bool))

    assert_refused(error, "axis", lambda: ck.count_nonzero(x, axis))

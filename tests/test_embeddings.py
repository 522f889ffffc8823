"""Embedding look-ups fused with a norm."""

import numpy as np
import pytest

import cukern as ck
from tests.support.accuracy import assert_identical
from tests.support.arrays import FLOATS, INTEGERS, bfloat16, name_of, random
from tests.support.errors import assert_refused
from tests.support.norms import assert_is_norm, gathered_sum
from tests.support.plans import SCOPES, first_width

each_norm = pytest.mark.parametrize("name", ["embedding_layer_norm", "embedding_rms_norm"])


def run(device, name, tables, indices, *parameters, **options):
    arrays = ([*map(device.put, group)] for group in (tables, indices))
    return device.get(getattr(ck, name)(*arrays, *map(device.put, parameters), **options))


def check(device, name, tables, indices, *parameters, mode="fill", dtype=None, **options):
    actual = run(device, name, tables, indices, *parameters, mode=mode, dtype=dtype, **options)

    assert_is_norm(actual, name, gathered_sum(tables, indices), *parameters, **options)
    return actual


def bert(rng, width, dtype):
    """Tables of tokens, positions and segments, and their ids."""
    tables = [random(rng, (rows, width), dtype) for rows in (50, 9, 2)]
    return tables, [rng.integers(0, 50, (4, 9)), np.arange(9), rng.integers(0, 2, (4, 1))]


@each_norm
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_matches_the_definition(device, rng, name, dtype):
    weight, bias = random(rng, 768, dtype), random(rng, 768, dtype)

    actual = check(device, name, *bert(rng, 768, dtype), weight, bias, mode="raise")

    assert (actual.shape, actual.dtype) == ((4, 9, 768), dtype)
    assert actual.flags.c_contiguous


@pytest.mark.parametrize("width", [1, 31, 1001, *(first_width(scope, 4) for scope in SCOPES)])
def test_any_width_with_good_and_bad_ids(device, rng, width):
    tables = [random(rng, (rows, width), np.float32) for rows in (3, 2)]
    indices = [np.array([2, 3, 0]), np.array([1, 0, 1])]
    out = device.put(np.zeros((3, width), np.float32))

    with pytest.raises(IndexError, match="id 3"):
        ck.embedding_layer_norm([*map(device.put, tables)], [*map(device.put, indices)], out=out)

    assert_is_norm(device.get(out), "layer_norm", gathered_sum(tables, indices))


def test_eps_and_weight_offset_are_honoured(device, rng):
    weight, bias = random(rng, 768, np.float32), random(rng, 768, np.float32)
    arrays = *bert(rng, 768, np.float32), weight, bias

    check(device, "embedding_rms_norm", *arrays, mode="raise", eps=0.5, weight_offset=1.0)


@each_norm
def test_one_bare_table_equals_the_norm_of_its_rows_bit_for_bit(device, rng, name):
    table, ids = random(rng, (10, 96), np.float32) / 100, rng.integers(0, 10, (3, 5))

    actual = getattr(ck, name)(device.put(table), device.put(ids))

    expected = getattr(ck, name.removeprefix("embedding_"))(device.put(table[ids]))
    assert_identical(device.get(actual), device.get(expected))


def test_sixteen_tables_with_ids_of_every_integer_dtype(device, rng):
    tables = [random(rng, (3 + i, 96), np.float16) for i in range(16)]
    indices = [rng.integers(0, 3 + i, 7).astype(dtype) for i, dtype in enumerate(INTEGERS * 2)]

    check(device, "embedding_layer_norm", tables, indices, mode="raise")


def test_the_sum_is_not_rounded(device):
    tables = np.array([[[256, 256]], [[0.5, -0.25]]], bfloat16)

    actual = run(device, "embedding_layer_norm", tables, np.zeros((2, 1), int))

    assert actual.tolist() == [[1, -1]]


@pytest.mark.parametrize(
    "dtypes, dtype, expected",
    [
        ((np.float16, bfloat16), None, np.float32),
        ((np.float32, np.float16), None, np.float32),
        ((np.int8, np.float16), None, np.float16),
        ((bfloat16, bfloat16), np.float32, np.float32),
        ((np.float32, np.float32), np.float16, np.float16),
        ((np.float32, np.float32), np.float64, np.float64),
    ],
    ids=str,
)
def test_tables_promote_and_dtype_overrides(device, rng, dtypes, dtype, expected):
    tables = [random(rng, (5, 96), each) for each in dtypes]

    actual = check(device, "embedding_rms_norm", tables, [np.arange(5)] * 2, dtype=dtype)

    assert actual.dtype == expected


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 1, 3)])
def test_ids_may_have_any_shape(device, rng, shape):
    tables, ids = [random(rng, (5, 96), np.float32)], np.asarray(rng.integers(0, 5, shape))

    assert check(device, "embedding_rms_norm", tables, [ids], mode="raise").shape == (*shape, 96)


BAD_IDS = [np.int64(10), np.int64(-1), np.int64(2**32), np.int8(-128), np.uint64(2**63 + 1)]


@pytest.mark.parametrize("bad", BAD_IDS, ids=repr)
def test_a_bad_id_is_named_or_filled_and_the_next_call_works(device, rng, bad):
    tables = [random(rng, (rows, 96), np.float32) for rows in (3, 10)]
    indices = [np.arange(3), np.array([[0, 9, 4], [1, 2, bad]], bad.dtype)]
    message = rf"indices\[1\] has the id {bad} at position \(1, 2\), but tables\[1\] has 10 rows"

    assert_refused(IndexError, message, lambda: run(device, "embedding_rms_norm", tables, indices))
    filled = check(device, "embedding_rms_norm", tables, indices)
    indices[1][1, 2] = 0
    mended = check(device, "embedding_rms_norm", tables, indices, mode="raise")

    assert np.isnan(filled).all(-1).tolist() == [[False, False, False], [False, False, True]]
    assert np.isfinite(mended).all()


def test_narrow_ids_into_a_table_longer_than_their_range(device, rng):
    tables = [random(rng, (300, 96), np.float32)]

    check(device, "embedding_rms_norm", tables, [np.uint8([0, 44, 255])], mode="raise")
    with pytest.raises(IndexError, match="id -1"):
        run(device, "embedding_rms_norm", tables, [np.int8([127, -1, 0])])


def test_one_bad_id_among_very_many_is_found(device):
    table, ids = np.ones((2, 4), np.float32), np.zeros(40_000, np.int64)
    ids[-1] = 2

    with pytest.raises(IndexError, match=r"position \(39999,\)"):
        run(device, "embedding_rms_norm", [table], [ids])


def test_ids_are_checked_even_where_a_table_is_empty(device):
    no_rows, no_columns = np.ones((0, 96), np.float32), np.ones((3, 0), np.float32)

    assert np.isnan(run(device, "embedding_rms_norm", [no_rows], [[0]], mode="fill")).all()
    assert run(device, "embedding_rms_norm", [no_columns], [[2]]).shape == (1, 0)
    for table in (no_rows, no_columns):
        with pytest.raises(IndexError, match="id 3"):
            run(device, "embedding_rms_norm", [table], [[3]])


def test_filling_takes_one_launch(device, rng, launches):
    run(device, "embedding_layer_norm", *bert(rng, 96, np.float16), mode="fill")

    assert len(launches) == 1


TABLE, IDS = np.ones((5, 8), np.float32), np.arange(4)


@pytest.mark.parametrize(
    "tables, indices, options, error, message",
    [
        ([], [], {}, ValueError, "tables has 0 entries; expected 1 to 16"),
        ([TABLE] * 17, [IDS] * 17, {}, ValueError, "tables has 17 entries"),
        ([TABLE] * 2, [IDS], {}, ValueError, "indices has 1 array.*expected 2"),
        ([TABLE[0]], [IDS], {}, ValueError, r"tables\[0\] has shape \(8,\)"),
        ([TABLE, TABLE[:, :7]], [IDS] * 2, {}, ValueError, r"tables\[1\].*expected \(rows, 8\)"),
        ([TABLE] * 2, [IDS, IDS[:3]], {}, ValueError, r"indices\[0\] \(4,\), indices\[1\] \(3,\)"),
        ([TABLE], [IDS * 1.0], {}, TypeError, r"indices\[0\] has dtype float64; expected integers"),
        ([TABLE], [IDS > 0], {}, TypeError, r"indices\[0\] has dtype bool"),
        ([TABLE * 1j], [IDS], {}, TypeError, r"tables\[0\] has dtype complex64"),
        ([TABLE], [IDS], {"mode": "clip"}, ValueError, "mode is 'clip'; expected 'raise' or"),
        ([TABLE], [IDS], {"eps": -1.0}, ValueError, "eps is -1.0"),
        ([TABLE], [IDS], {"dtype": int}, TypeError, "dtype is int64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_refused(device, tables, indices, options, error, message):
    assert_refused(
        error, message, lambda: run(device, "embedding_layer_norm", tables, indices, **options)
    )


def test_a_short_weight_is_refused(device):
    with pytest.raises(ValueError, match=r"weight has shape \(7,\).*expected \(8,\)"):
        run(device, "embedding_layer_norm", [TABLE], [IDS], TABLE[0, :7])

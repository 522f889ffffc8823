"""The bitwise operations, against NumPy."""

import numpy as np
import pytest

import cukern as ck
from tests.support.accuracy import assert_identical
from tests.support.arrays import BITS, LAYOUTS, laid_out, name_of, random, special_values
from tests.support.errors import assert_refused

BINARY = ["bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"]
each_dtype = pytest.mark.parametrize("dtype", BITS, ids=name_of)


def run(device, name, *operands):
    sent = [device.put(x) if isinstance(x, np.ndarray) else x for x in operands]
    return device.get(getattr(ck, name)(*sent))


def check(device, name, *operands):
    assert_identical(run(device, name, *operands), getattr(np, name)(*operands))


def telling_values(rng, dtype):
    """Every value of a one-byte dtype. For others, the edges, all shift counts, and some more."""
    if dtype.kind != "b" and dtype.itemsize == 1:
        return np.arange(256, dtype=np.uint8).view(dtype)
    counts = np.arange(-3, 70).astype(dtype)
    return np.concatenate([special_values(dtype), counts, random(rng, 50, dtype)])


@each_dtype
@pytest.mark.parametrize("name", BINARY)
def test_all_pairs_of_telling_values(device, rng, name, dtype):
    values = telling_values(rng, dtype)

    check(device, name, *np.meshgrid(values, values))


@each_dtype
@pytest.mark.parametrize("name", ["invert", "bitwise_count"])
def test_unary_operations(device, rng, name, dtype):
    check(device, name, telling_values(rng, dtype))


@pytest.mark.parametrize(
    "name, value, count, expected",
    [
        ("left_shift", np.uint8(255), 32, 0),
        ("right_shift", np.int32(-8), 32, -1),
        ("left_shift", np.int32(1), -1, 0),
    ],
)
def test_shift_counts_outside_the_width(device, name, value, count, expected):
    assert (run(device, name, np.full(37, value), count) == expected).all()


@pytest.mark.parametrize(
    "a, b",
    [("i1", "u1"), ("u4", "i2"), ("?", "u2"), ("i8", "u4"), ("u1", "u8"), ("i4", "?")],
)
@pytest.mark.parametrize("name", ["bitwise_xor", "right_shift"])
def test_dtypes_promote_as_in_numpy(device, rng, name, a, b):
    check(device, name, *np.meshgrid(*(telling_values(rng, np.dtype(each)) for each in (a, b))))


@pytest.mark.parametrize(
    "dtype, scalar",
    [
        (np.uint8, 3),
        (np.int16, -3),
        (np.uint64, 2**64 - 1),
        (np.int64, -(2**63)),
        (np.uint8, True),
        (bool, True),
        (bool, 3),
        (np.uint8, np.int16(-3)),
        (np.uint8, np.uint64(2**63 + 5)),
        (np.int8, np.True_),
    ],
    ids=repr,
)
def test_scalars_on_either_side(device, rng, dtype, scalar):
    x = telling_values(rng, np.dtype(dtype))

    check(device, "bitwise_or", x, scalar)
    check(device, "left_shift", scalar, x)


@pytest.mark.parametrize("a, b", [(3, 5), (3, np.uint8(5)), (np.uint8(3), 5)], ids=repr)
def test_scalars_alone(a, b):
    assert_identical(ck.bitwise_or(a, b), np.bitwise_or(a, b))


def test_a_scalar_is_a_run_time_value(device, rng, launches):
    x = random(rng, 37, np.uint8)

    for mask in (1, 254):
        check(device, "bitwise_or", x, mask)

    assert launches[0].kernel == launches[1].kernel


def test_a_bool_is_true_whatever_its_nonzero_byte(device):
    a, b = np.meshgrid(*[np.uint8([0, 1, 2, 128, 255] * 4)] * 2)
    raw_a, raw_b = device.put(a).view(bool), device.put(b).view(bool)

    for name in BINARY:
        actual = device.get(getattr(ck, name)(raw_a, raw_b))
        assert_identical(actual, getattr(np, name)(a != 0, b != 0))
    assert_identical(device.get(ck.invert(raw_a)), a == 0)


@pytest.mark.parametrize(
    "a, b",
    [((37, 131), (131,)), ((37, 1), (1, 131)), ((), (50,)), ((3, 1, 5), (4, 1)), ((0, 1), (3,))],
    ids=str,
)
def test_operands_broadcast(device, rng, a, b):
    check(device, "bitwise_xor", random(rng, a, np.uint8), random(rng, b, np.uint8))


@pytest.mark.parametrize("dtype", [np.uint8, np.int64], ids=name_of)
@pytest.mark.parametrize("lay", LAYOUTS, ids=name_of)
def test_an_operand_or_out_in_another_layout(device, rng, lay, dtype):
    a, b = random(rng, (67, 131), dtype), random(rng, (67, 131), dtype)
    out = device.put(lay(np.zeros_like(a)))

    check(device, "bitwise_xor", a, lay(b))
    ck.bitwise_xor(device.put(a), device.put(b), out=out)
    assert_identical(device.get(out), a ^ b)


def test_every_misalignment_and_length_writes_only_its_own_bytes(device, rng):
    values = random(rng, 80, np.uint8)
    for start in range(17):
        source = device.put(laid_out(values, offset=start * 7 % 16))
        for length in (1, 2, 15, 16, 17, 33, 63):
            frame, expected = device.put(np.zeros(80, np.uint8)), np.zeros(80, np.uint8)
            expected[start : start + length] = ~values[:length]

            ck.invert(source[:length], out=frame[start : start + length])

            assert_identical(device.get(frame), expected)


def test_an_array_xor_its_own_transpose_into_itself(device, rng):
    x = random(rng, (100, 100), np.int32)
    square = device.put(x)

    ck.bitwise_xor(square, square.T, out=square)

    assert_identical(device.get(square), x ^ x.T)


def test_the_array_api_names_are_aliases():
    assert ck.bitwise_left_shift is ck.left_shift
    assert ck.bitwise_right_shift is ck.right_shift
    assert ck.bitwise_invert is ck.invert


@pytest.mark.parametrize(
    "dtype, b, error, message",
    [
        (np.uint8, 256, OverflowError, "b is 256, which does not fit uint8; expected 0 to 255"),
        (np.uint8, -1, OverflowError, "b is -1"),
        (np.uint64, 2**64, OverflowError, "does not fit uint64"),
        (np.uint64, np.ones(4, np.int64), TypeError, "a has dtype uint64 and b has dtype int64"),
        (np.uint8, 1.0, TypeError, "b has dtype float64; expected bool or integers"),
        (np.uint8, np.ones(4, np.float32), TypeError, "b has dtype float32"),
        (np.uint8, None, TypeError, "b is None"),
        (np.uint8, np.ones(3, np.uint8), ValueError, r"a \(4,\), b \(3,\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_operands_are_refused(device, dtype, b, error, message):
    a = np.ones(4, dtype)

    assert_refused(
        error,
        message,
        lambda: run(device, "bitwise_and", a, b),
        lambda: check(device, "bitwise_and", a, 1),
    )

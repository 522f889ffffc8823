"""`pad`, against `numpy.pad`, bit for bit."""

import numpy as np
import pytest

import cukern as ck
from cukern._skeletons import pad
from tests.support.accuracy import assert_identical
from tests.support.arrays import NUMBERS, name_of, random, sliced, special_values
from tests.support.errors import assert_refused

MODES = ["constant", "edge", "reflect", "symmetric", "wrap"]
each_mode = pytest.mark.parametrize("mode", MODES)


@pytest.fixture(params=["gathered", "moved"])
def each_method(request, runtime, monkeypatch):
    """Has packs made in one way and then the other, whatever the length of the rows."""
    monkeypatch.setattr(pad, "_is_short", lambda *_: request.param == "gathered")


def check(device, x, pad_width, mode="constant", **options):
    actual = ck.pad(device.put(x), pad_width, mode, **options)

    assert_identical(device.get(actual), np.pad(x, pad_width, mode, **options))


@pytest.mark.usefixtures("each_method")
@each_mode
def test_every_width_on_every_short_axis(device, mode):
    for length in (1, 2, 3, 4, 5, 17):
        for before in (0, 1, 2, 3, 4, 9, 40):
            for after in (0, 1, 3, 8, 41):
                check(device, np.arange(1, length + 1, dtype=np.int16), (before, after), mode)


@pytest.mark.parametrize(
    "values, widths, mode, expected",
    [
        ([1, 2], (2, 0), "reflect", [1, 2, 1, 2]),
        ([0, 1], (1, 3), "wrap", [1, 0, 1, 0, 1, 0]),
        ([0, 1, 2], (1, 8), "reflect", [1, 0, 1, 2, 1, 0, 1, 2, 1, 0, 1, 2]),
    ],
)
def test_pads_wider_than_the_axis(device, values, widths, mode, expected):
    assert device.get(ck.pad(device.put(np.int16(values)), widths, mode)).tolist() == expected


@pytest.mark.usefixtures("each_method")
@each_mode
@pytest.mark.parametrize(
    "shape, widths",
    [
        ((3, 9001), ((0, 0), (200, 200))),
        ((300, 3), ((0, 0), (1, 2))),
        ((2, 3, 33, 65), ((0, 0), (0, 0), (1, 1), (1, 1))),
        ((2, 30, 41, 3), ((0, 0), (5, 0), (2, 50), (0, 0))),
        ((5, 6, 7), ((1, 2), (7, 0), (3, 4))),
        ((9, 40, 7), ((2, 11), (0, 0), (0, 0))),
    ],
    ids=["audio", "short rows", "images", "channels last", "volume", "outer axis"],
)
def test_common_shapes_in_one_launch(device, rng, launches, mode, shape, widths):
    check(device, random(rng, shape, np.int16), widths, mode)

    assert len(launches) == 1


@pytest.mark.usefixtures("each_method")
@pytest.mark.parametrize("mode", ["constant", "reflect"])
@pytest.mark.parametrize("dtype", NUMBERS, ids=name_of)
def test_every_dtype_keeps_its_bits(device, rng, mode, dtype):
    x = rng.choice(special_values(dtype), (7, 67))

    check(
        device, x, ((1, 2), (19, 3)), mode, **{"constant_values": 1} if mode == "constant" else {}
    )


@pytest.mark.parametrize("lay_x, lay_out", [(np.array, sliced), (sliced, np.array)], ids=name_of)
def test_unpadded_axes_that_only_one_array_has_end_to_end(device, rng, lay_x, lay_out):
    x, widths = lay_x(random(rng, (3, 5, 19), np.int16)), ((1, 2), (0, 0), (0, 0))
    expected = np.pad(x, widths, "wrap")
    out = device.put(lay_out(np.zeros_like(expected)))

    ck.pad(device.put(x), widths, "wrap", out=out)

    assert_identical(device.get(out), expected)


@pytest.mark.usefixtures("each_method")
def test_broadcast_input(device, rng):
    for shape in ((67,), (9, 1), ()):
        check(device, np.broadcast_to(random(rng, shape, np.int16), (9, 67)), 3, "wrap")


def test_rows_may_outnumber_a_grids_second_axis(device, rng):
    x = random(rng, (65536, 2), np.int16)

    actual = ck.pad(device.put(x), {-1: 1}, "reflect")

    assert_identical(device.get(actual), x[:, [1, 0, 1, 0]])


@pytest.mark.parametrize(
    "pad_width",
    [0, 2, (2,), (1, 2), ((1, 2),), ((1,), (2,)), [[1, 2], [3, 4]], np.int8(2), np.array([1, 2])],
    ids=repr,
)
def test_every_form_of_pad_width(device, rng, pad_width):
    check(device, random(rng, (3, 4), np.int16), pad_width)


@pytest.mark.parametrize(
    "pad_width, pairs",
    [({}, 0), ({-1: (2, 3)}, ((0, 0), (2, 3))), ({1: 1, 0: (0, 4)}, ((0, 4), (1, 1)))],
    ids=repr,
)
def test_pad_width_as_a_dict(device, rng, pad_width, pairs):
    x = random(rng, (3, 4), np.int16)

    assert_identical(device.get(ck.pad(device.put(x), pad_width)), np.pad(x, pairs))


@pytest.mark.parametrize("dtype", [np.int16, np.float16], ids=name_of)
@pytest.mark.parametrize(
    "values",
    [7, -1.9, -0.0, True, (7,), (7, 8), ((7,), (8,)), ((5, 6), (7, 8)), np.float32([1.5, 2.5])],
    ids=repr,
)
def test_every_form_of_constant_values(device, rng, dtype, values):
    x = random(rng, (3, 4), dtype)

    check(device, x, ((1, 2), (3, 4)), constant_values=values)
    check(device, np.asfortranarray(x), ((1, 2), (3, 4)), constant_values=values)


@pytest.mark.parametrize(
    "dtype, value",
    [(np.uint64, 2**64 - 1), (np.int64, -(2**63)), (np.float64, np.nan), (np.complex128, 1 - 2j)],
)
def test_constants_that_a_double_cannot_carry(device, dtype, value):
    check(device, np.ones((3, 4), dtype), 2, constant_values=value)


def test_constants_that_compare_equal_are_told_apart(device):
    for value in (0.0, -0.0, 0):
        check(device, np.ones((3, 4), np.float16), 1, constant_values=value)


def test_an_argument_that_changes_between_calls_is_read_again(device):
    widths, values = [[1, 1], [1, 1]], np.array([3, 4])
    for _ in range(2):
        check(device, np.ones((3, 4), np.int16), widths, constant_values=values)
        widths[0][0] += 1
        values += 1


def test_empty_and_0d_arrays(device):
    check(device, np.ones((0, 3), np.int16), 2, constant_values=5)
    check(device, np.ones((0,), np.int16), (1, 0), constant_values=5)
    check(device, np.ones((0, 3), np.int16), ((0, 0), (1, 1)), "reflect")
    check(device, np.array(3, np.int16), 2)


def test_the_input_may_be_the_inside_of_out(device, rng):
    frame = random(rng, (40, 300), np.int16)
    out = device.put(frame)

    ck.pad(out[3:-1, 3:-1], (1, 3), "wrap", out=out)

    assert_identical(device.get(out), np.pad(frame[3:-1, 3:-1], (1, 3), "wrap"))


@pytest.mark.parametrize(
    "pad_width, options, error, message",
    [
        (1, {"mode": "mean"}, ValueError, "constant, edge, reflect, symmetric, wrap"),
        (1, {"mode": len}, ValueError, "not supported"),
        (-1, {}, ValueError, "pad_width can't contain negative values"),
        (1.0, {}, TypeError, "pad_width must be of integral type"),
        (True, {}, TypeError, "pad_width must be of integral type"),
        (None, {}, TypeError, "pad_width must be of integral type"),
        (lambda: 1, {}, TypeError, "pad_width"),
        ((1, 2, 3), {}, ValueError, r"pad_width has shape \(3,\)"),
        (((1, 2), (3,)), {}, ValueError, "pad_width"),
        ((), {}, ValueError, r"pad_width has shape \(0,\)"),
        (2**62, {}, ValueError, "pad_width"),
        ({2: 1}, {}, np.exceptions.AxisError, "axis 2 is out of bounds"),
        ({"x": 1}, {}, TypeError, "a key of pad_width"),
        ({0: 1.5}, {}, TypeError, "pad_width must be of integral type"),
        (1, {"constant_values": "a"}, TypeError, "constant_values is 'a'"),
        (1, {"constant_values": None}, TypeError, "constant_values is None"),
        (1, {"constant_values": (1, 2, 3)}, ValueError, r"constant_values has shape \(3,\)"),
        (1, {"constant_values": 2**70}, OverflowError, "constant_values"),
        (1, {"constant_values": np.nan}, ValueError, "constant_values"),
        (1, {"mode": "edge", "constant_values": 1}, ValueError, "constant_values is unsupported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_refused(device, pad_width, options, error, message):
    x = device.put(np.ones((3, 4), np.int16))

    assert_refused(error, message, lambda: ck.pad(x, pad_width, **options), lambda: ck.pad(x, 1))


@pytest.mark.parametrize("mode", MODES[1:])
def test_only_a_constant_extends_an_empty_axis(device, mode):
    with pytest.raises(ValueError, match="can't extend empty axis 0"):
        ck.pad(device.put(np.ones((0, 3))), 1, mode)

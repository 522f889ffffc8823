"""The activations against their definitions, evaluated in float64 or by mpmath."""

import math

import mpmath
import numpy as np
import pytest

import cukern as ck
from tests.support.accuracy import assert_identical, assert_within_ulps
from tests.support.arrays import FLOATS
from tests.support.errors import assert_refused
from tests.support.kinds import PiecewiseLinear
from tests.support.operations import ACTIVATIONS, GATED

INF = math.inf
NARROW, WIDE = FLOATS[:2], FLOATS[2:]

pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")


def each_setting(rows):
    cases = [(row, setting) for row in rows for setting in row.settings]
    ids = ["-".join(map(str, [row, *setting.values()])) for row, setting in cases]
    return pytest.mark.parametrize("row, setting", cases, ids=ids)


# ---- Accuracy


def every_value(dtype):
    return np.arange(1 << 16, dtype=np.uint16).view(dtype)


def whole_range(dtype, rng, count):
    """Finite values: the formulas' seams, and `count` each from the middle, tails and extremes."""
    info = np.finfo(dtype)
    underflows = -np.log([info.smallest_normal, info.smallest_subnormal], dtype=np.float64)
    tails = np.concatenate([underflows, np.sqrt(2 * underflows), np.cbrt(14 * underflows)])
    seams = np.array([info.smallest_normal, 2**-60, 0.5, 1, 3, 6, 15, 20, 40, 2**60], dtype)
    sizes = [
        [0, info.smallest_subnormal, info.smallest_normal / 3, info.max],
        seams,
        np.nextafter(seams, 0),
        np.nextafter(seams, INF),
        rng.uniform(0, 4, count),
        2 ** rng.uniform(-12, 8, count),
        rng.choice(tails, count) * rng.uniform(0.96, 1.02, count),
        2 ** rng.uniform(info.minexp, info.maxexp - 1, count),
    ]
    sizes = np.concatenate(sizes).astype(dtype)
    return np.concatenate([sizes, -sizes])


def in_mpmath(function, x):
    """`function(x)`, to a long double's precision."""
    with mpmath.workprec(100):
        exact = function(np.array([mpmath.mpf(each) for each in x.tolist()]))
        high = exact.astype(np.float64)
        low = (exact - np.where(np.isfinite(high), high, exact)).astype(np.float64)
    return high.astype(np.longdouble) + low


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@each_setting(ACTIVATIONS)
def test_every_16_bit_value_is_within_1_ulp(device, row, setting, dtype):
    row.check(device, {"x": every_value(dtype), **setting})


@each_setting(ACTIVATIONS)
def test_float32_is_accurate_on_a_dense_sample(device, rng, row, setting):
    row.check(device, {"x": whole_range(np.float32, rng, 10_000), **setting})


@pytest.mark.parametrize("dtype", WIDE, ids=str)
@each_setting(ACTIVATIONS)
def test_whole_range_agrees_with_mpmath(device, rng, row, setting, dtype):
    arguments = {"x": whole_range(dtype, rng, 32), **setting}

    row.assert_right(row.run(device, arguments), arguments | {"evaluate": in_mpmath})


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@each_setting(ACTIVATIONS)
def test_infinities_give_the_limits_and_nan_gives_nan(device, row, setting, dtype):
    x = np.array([-INF, INF, *[math.nan, -math.nan] * 8, math.nan], dtype)  # A body and a tail.

    (actual,) = row.run(device, {"x": x, **setting})

    assert_within_ulps(actual, row.exact(x, **setting), ulps=1 if row.name == "selu" else 0)


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
@each_setting([row for row in ACTIVATIONS if isinstance(row, PiecewiseLinear)])
def test_piecewise_linear_functions_are_exact_at_corners_and_on_subnormals(
    device, rng, row, setting, dtype
):
    compute = np.promote_types(dtype, np.float32)
    x = whole_range(compute, rng, 0).astype(dtype)

    (actual,) = row.run(device, {"x": x, **setting})

    exact = row.exact(x, lambda definition, x: definition(x), **setting).astype(compute)
    assert_within_ulps(actual, exact.astype(np.float64), ulps=0)


@pytest.mark.parametrize("dtype", WIDE, ids=str)
@pytest.mark.parametrize("name", ["sigmoid", "hard_sigmoid", "softsign"])
def test_rounding_never_passes_1(device, name, dtype):
    x = np.geomspace(1, 1e20, 50_000).astype(dtype)

    assert device.get(getattr(ck, name)(device.put(x))).max() == 1


@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [
        ("gelu", -6, -5.91953e-9),
        ("elu", -1e-8, -1e-8),
        ("softplus", 100, 100),
        ("tanhshrink", 1e-4, 3.33333e-13),
        ("leaky_relu", -200, -2),
    ],
)
def test_known_values_under_the_defaults(device, name, x, expected):
    actual = getattr(ck, name)(device.put(np.full(4, x, np.float32)))

    np.testing.assert_allclose(device.get(actual), expected, rtol=2e-6)


@each_setting(ACTIVATIONS)
def test_definitions_are_those_of_pytorch(device, row, setting):
    torch = pytest.importorskip("torch")
    functions = vars(torch.nn.functional)
    theirs = functions.get(row.name) or functions.get(row.name.replace("_", ""))
    if theirs is None:
        pytest.skip("PyTorch has no such function")
    x = np.linspace(-7, 7, 113)

    (actual,) = row.run(device, {"x": x, **setting})

    expected = theirs(torch.from_numpy(x), **setting).numpy()
    np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-14)


# ---- Gated activations


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@each_setting(GATED)
def test_gated_activations_round_once(device, rng, row, setting, dtype):
    gate = every_value(dtype) if dtype in NARROW else whole_range(dtype, rng, 32)
    # A large x lifts tails that the activation alone would round to zero.
    x = (rng.choice([-1, 1], gate.size) * 2 ** rng.uniform(-4, 15, gate.size)).astype(dtype)
    arguments = {"x": x, "gate": gate, **setting}

    results = row.run(device, arguments)

    row.assert_right(results, arguments | {"evaluate": in_mpmath if dtype in WIDE else None})


def test_swiglu_of_packed_halves_equals_that_of_their_copies(device, rng):
    packed = rng.normal(size=(2, 6840)).astype(np.float16)  # The second half is misaligned.
    on_device = device.put(packed)
    gate, x = (device.put(half.copy()) for half in np.split(packed, 2, axis=1))

    actual = ck.swiglu(on_device[:, 3420:], gate=on_device[:, :3420])

    assert_identical(device.get(actual), device.get(ck.swiglu(x, gate=gate)))


def test_gated_operands_broadcast_and_promote(device, rng):
    x, gate = rng.normal(size=(3, 1)).astype(NARROW[0]), rng.normal(size=8).astype(NARROW[1])

    GATED[0].check(device, {"x": x, "gate": gate})


# ---- Arguments


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint16, np.int64])
def test_integers_become_the_float_that_numpy_gives(device, dtype):
    x = np.array([0, 1, 3]).astype(dtype)

    actual = device.get(ck.softsign(device.put(x)))

    assert_identical(actual, (x / (1.0 + x)).astype(np.result_type(dtype, np.float16)))


def test_parameters_are_not_rounded_to_float16(device):
    x = np.array([0.1, -60000], np.float16)  # The first is a little under 0.1.

    assert device.get(ck.threshold(device.put(x), 0.09996, 0))[0] == x[0]
    assert device.get(ck.leaky_relu(device.put(x), 1e-8))[1] == np.float16(-6e-4)


def test_parameters_may_be_numpy_scalars_and_value_may_be_nan(device):
    x = device.put(np.array([-1, 2], np.float32))

    np.testing.assert_array_equal(device.get(ck.leaky_relu(x, np.float16(0.5))), [-0.5, 2])
    np.testing.assert_array_equal(device.get(ck.threshold(x, 0, math.nan)), [math.nan, 2])


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("celu", (0,), "alpha is 0.*; expected a magnitude from 1.2e-38 to 8.5e"),
        ("celu", (1e-50,), "alpha is 1e-50"),
        ("celu", (math.nan,), "alpha is nan"),
        ("softplus", (0.0,), "beta is 0"),
        ("softplus", (INF,), "beta is inf"),
        ("elu", (1e39,), r"alpha is 1e\+39; expected a finite float32"),
        ("leaky_relu", (math.nan,), "negative_slope is nan"),
        ("softshrink", (-1,), "lambd is -1.*; expected 0 or more"),
        ("softshrink", (math.nan,), "lambd is nan"),
        ("hardshrink", (math.nan,), "lambd is nan"),
        ("threshold", (math.nan, 0), "threshold is nan"),
        ("hardtanh", (1, -1), "min_val is 1.* and max_val is -1.*; expected min_val <= max_val"),
        ("hardtanh", (0, math.nan), "max_val is nan"),
        ("gelu", ("fast",), "approximate is 'fast'; expected 'none' or 'tanh'"),
    ],
)
def test_bad_parameters_are_refused_before_any_write(device, name, arguments, message):
    x, out, other = (device.put(np.array([-1, 2], np.float32)) for _ in range(3))
    function = getattr(ck, name)
    fit = ["tanh" if isinstance(each, str) else type(each)(1) for each in arguments]

    assert_refused(
        ValueError,
        message,
        lambda: function(x, *arguments, out=out),
        lambda: function(x, *fit, out=other),
    )

    assert device.get(out).tolist() == [-1, 2]


def test_wrong_types_are_refused(device):
    x = device.put(np.ones(4, np.float32))

    with pytest.raises(TypeError, match="alpha is an array; expected a number"):
        ck.elu(x, x)
    with pytest.raises(TypeError, match="gate is None"):
        ck.swiglu(x, gate=None)

"""The activations against their definitions, evaluated in float64 or by mpmath."""

import math
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import mpmath
import numpy as np
import pytest

import cukern as ck
from tests.support.accuracy import assert_identical, assert_within_ulps
from tests.support.errors import assert_refused

INF = math.inf
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
NARROW = [np.dtype(np.float16), BFLOAT16]
WIDE = [np.dtype(np.float32), np.dtype(np.float64)]
FLUSHED = 1e-35  # What float32 and bfloat16 results may lose to flushed subnormals.

pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")


# ---- Definitions. They take arrays of float64, or of mpmath's numbers.


def elementary(in_float64, in_mpmath):
    return lambda x: (np.frompyfunc(in_mpmath, 1, 1) if x.dtype == object else in_float64)(x)


exp = elementary(np.exp, mpmath.exp)
expm1 = elementary(np.expm1, mpmath.expm1)
log1p = elementary(np.log1p, mpmath.log1p)
tanh = elementary(np.tanh, mpmath.tanh)
erfc = elementary(np.vectorize(math.erfc), mpmath.erfc)


def constant(x, digits):
    return mpmath.mpf(digits) if x.dtype == object else float(digits)


def tamed(x):
    """No float can tell the exponentials beyond this apart, and mpmath is slow there."""
    return np.clip(x, -2000, 2000)


def sigmoid(x):
    return 1 / (1 + exp(-tamed(x)))


def softplus(x, beta=1):
    return np.where(beta * x > 0, x, 0) + log1p(exp(-abs(tamed(beta * x)))) / beta


def celu(x, alpha=1):
    return np.where(x > 0, x, alpha * expm1(tamed(x / alpha)))


def elu(x, alpha=1):
    return np.where(x > 0, x, expm1(tamed(x)) * alpha)


def selu(x):
    return elu(x, constant(x, "1.673263242354377284817")) * constant(x, "1.050700987355480493419")


def gelu(x, approximate="none"):
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 * u), which does not cancel.
        cubic = x + x**3 * constant(x, "0.044715")
        return x * sigmoid(2 * cubic * constant(x, "0.7978845608028653558799"))
    return x * erfc(-tamed(x) * constant(x, "0.7071067811865475244008")) / 2


def tanhshrink(x):
    series = x**3 / 3 - 2 * x**5 / 15 + 17 * x**7 / 315
    return np.where(abs(x) < 1e-3, series, x - tanh(tamed(x)))


def hardtanh(x, min_val=-1, max_val=1):
    return np.clip(x, min_val, max_val)


class Row(NamedTuple):
    name: str
    definition: Callable
    limits: tuple[float, float]  # At -inf and at inf.
    arguments: tuple = ()

    def __str__(self):
        return "-".join([self.name, *map(str, self.arguments)])

    def run(self, device, x):
        result = device.get(getattr(ck, self.name)(device.put(x), *self.arguments))
        assert result.dtype == x.dtype
        return result

    def exact(self, x, dtype):
        """At finite `x`, with the parameters as `dtype` holds them."""
        held = float if dtype == np.float64 else lambda a: float(np.float32(a))
        return self.definition(x, *[a if isinstance(a, str) else held(a) for a in self.arguments])


# These only compare, or round once, so their results are exact.
PIECEWISE_LINEAR = [
    Row("relu", lambda x: np.maximum(x, 0), (0, INF)),
    Row("relu6", lambda x: np.clip(x, 0, 6), (0, 6)),
    Row("leaky_relu", lambda x, slope: np.where(x > 0, x, slope * x), (-INF, INF), (0.01,)),
    Row("leaky_relu", lambda x, slope: np.where(x > 0, x, slope * x), (INF, INF), (-3,)),
    Row("leaky_relu", lambda x, slope: np.maximum(x, 0), (0, INF), (0,)),
    Row("threshold", lambda x, bound, value: np.where(x <= bound, value, x), (7, INF), (0.5, 7)),
    Row("threshold", lambda x, bound, value: np.where(x <= bound, value, x), (-2, INF), (0, -2)),
    Row("hardtanh", hardtanh, (-1, 1)),
    Row("hardtanh", hardtanh, (0, INF), (0, INF)),
    Row("hardtanh", hardtanh, (2, 2), (2, 2)),
    *(
        Row("hardshrink", lambda x, k=0.5: np.where(abs(x) <= k, 0, x), (-INF, INF), lambd)
        for lambd in [(), (0,), (1e-40,), (-1,)]
    ),
    *(
        Row("softshrink", lambda x, k=0.5: x - np.clip(x, -k, k), (-INF, INF), lambd)
        for lambd in [(), (0,), (1e-40,), (0.1,)]
    ),
]
ACTIVATIONS = [
    *PIECEWISE_LINEAR,
    Row("hard_sigmoid", lambda x: np.clip(x + 3, 0, 6) / 6, (0, 1)),
    Row("hard_swish", lambda x: x * np.clip(x + 3, 0, 6) / 6, (0, INF)),
    Row("softsign", lambda x: x / (1 + abs(x)), (-1, 1)),
    Row("sigmoid", sigmoid, (0, 1)),
    Row("silu", lambda x: x * sigmoid(x), (0, INF)),
    Row("softplus", softplus, (0, INF)),
    Row("softplus", softplus, (0, INF), (1e-20,)),
    Row("softplus", softplus, (-INF, 0), (-2.7,)),
    Row("log_sigmoid", lambda x: -softplus(-x), (-INF, 0)),
    Row("mish", lambda x: x * tanh(tamed(softplus(x))), (0, INF)),
    Row("elu", elu, (-1, INF)),
    Row("elu", elu, (0.3, INF), (-0.3,)),
    Row("elu", elu, (-32768, INF), (32768,)),
    Row("celu", celu, (-1, INF)),
    Row("celu", celu, (-1e30, INF), (1e30,)),
    Row("celu", celu, (-INF, INF), (-0.03,)),
    Row("selu", selu, (-1.7580993408473768, INF)),
    Row("tanhshrink", tanhshrink, (-INF, INF)),
    Row("gelu", gelu, (0, INF)),
    Row("gelu", gelu, (0, INF), ("tanh",)),
]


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


def assert_accurate(actual, x, exact_at, factor=1):
    """The accuracy that the documentation promises. `factor` magnifies what underflow loses."""
    exact = exact_at(x)
    slack = FLUSHED * factor if x.dtype in (BFLOAT16, np.float32) else 0
    if x.dtype == np.float64:
        slack = (factor - 1) * math.ulp(0.0)
    if x.dtype in WIDE:
        most = np.finfo(x.dtype).max
        moves = [abs(exact_at(np.nextafter(x, end)) - exact) for end in (-most, most)]
        slack += np.maximum(*np.nan_to_num(moves, posinf=0))
    assert_within_ulps(actual, exact, ulps=8 if x.dtype in WIDE else 1, slack=slack)


def assert_accurate_against_float64(device, row, x):
    assert_accurate(row.run(device, x), x, lambda x: row.exact(x.astype(np.float64), x.dtype))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("row", ACTIVATIONS, ids=str)
def test_every_finite_16_bit_value_is_within_1_ulp(device, row, dtype):
    x = every_value(dtype)

    assert_accurate_against_float64(device, row, x[np.isfinite(x)])


@pytest.mark.parametrize("row", ACTIVATIONS, ids=str)
def test_float32_is_accurate_on_a_dense_sample(device, rng, row):
    assert_accurate_against_float64(device, row, whole_range(np.float32, rng, 10_000))


@pytest.mark.parametrize("dtype", WIDE, ids=str)
@pytest.mark.parametrize("row", ACTIVATIONS, ids=str)
def test_whole_range_agrees_with_mpmath(device, rng, row, dtype):
    x = whole_range(dtype, rng, 32)

    actual = row.run(device, x)

    assert_accurate(actual, x, lambda x: in_mpmath(lambda x: row.exact(x, dtype), x))


@pytest.mark.parametrize("dtype", NARROW + WIDE, ids=str)
@pytest.mark.parametrize("row", ACTIVATIONS, ids=str)
def test_infinities_give_the_limits_and_nan_gives_nan(device, row, dtype):
    x = np.array([-INF, INF, *[math.nan, -math.nan] * 8, math.nan], dtype)  # A body and a tail.

    actual = row.run(device, x)

    limits = np.array([*row.limits, *[math.nan] * 17])
    assert_within_ulps(actual, limits, ulps=1 if row.name == "selu" else 0)


@pytest.mark.parametrize("dtype", [BFLOAT16, *WIDE], ids=str)
@pytest.mark.parametrize("row", PIECEWISE_LINEAR, ids=str)
def test_piecewise_linear_functions_are_exact_at_corners_and_on_subnormals(device, rng, row, dtype):
    compute = np.promote_types(dtype, np.float32)
    x = whole_range(compute, rng, 0).astype(dtype)
    x = x[np.isfinite(x)]

    actual = row.run(device, x)

    exact = row.exact(x.astype(np.float64), dtype).astype(compute)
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


@pytest.mark.parametrize("row", ACTIVATIONS, ids=str)
def test_definitions_are_those_of_pytorch(device, row):
    torch = pytest.importorskip("torch")
    functions = torch.nn.functional
    theirs = getattr(functions, row.name, None) or getattr(functions, row.name.replace("_", ""))
    x = np.linspace(-7, 7, 113)
    if row.name == "gelu" and row.arguments:
        expected = theirs(torch.from_numpy(x), approximate=row.arguments[0])
    else:
        expected = theirs(torch.from_numpy(x), *row.arguments)

    np.testing.assert_allclose(row.run(device, x), expected.numpy(), rtol=1e-12, atol=1e-14)


# ---- Gated activations

GATED = [
    pytest.param(ck.swiglu, {}, lambda gate: gate * sigmoid(gate), id="swiglu"),
    pytest.param(ck.geglu, {}, gelu, id="geglu"),
    pytest.param(ck.geglu, {"approximate": "tanh"}, lambda gate: gelu(gate, "tanh"), id="tanh"),
]


@pytest.mark.parametrize("dtype", NARROW + WIDE, ids=str)
@pytest.mark.parametrize(("function", "options", "activation"), GATED)
def test_gated_activations_round_once(device, rng, function, options, activation, dtype):
    gate = every_value(dtype) if dtype in NARROW else whole_range(dtype, rng, 32)
    gate = gate[np.isfinite(gate)]
    # A large x lifts tails that the activation alone would round to zero.
    x = (rng.choice([-1, 1], gate.size) * 2 ** rng.uniform(-4, 15, gate.size)).astype(dtype)

    actual = device.get(function(device.put(x), gate=device.put(gate), **options))

    def exact_at(gate):
        wide = gate.astype(np.float64)
        exact = activation(wide) if dtype in NARROW else in_mpmath(activation, wide)
        return x.astype(np.float64) * exact

    assert_accurate(actual, gate, exact_at, np.maximum(abs(x.astype(np.float64)), 1))


def test_swiglu_of_packed_halves_equals_that_of_their_copies(device, rng):
    packed = rng.normal(size=(2, 6840)).astype(np.float16)  # The second half is misaligned.
    on_device = device.put(packed)
    gate, x = (device.put(half.copy()) for half in np.split(packed, 2, axis=1))

    actual = ck.swiglu(on_device[:, 3420:], gate=on_device[:, :3420])

    assert_identical(device.get(actual), device.get(ck.swiglu(x, gate=gate)))


def test_gated_operands_broadcast_and_promote(device, rng):
    x = rng.normal(size=(3, 1)).astype(np.float16)
    gate = rng.normal(size=8).astype(BFLOAT16)

    actual = device.get(ck.geglu(device.put(x), gate=device.put(gate)))

    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, x * gelu(gate.astype(np.float64)), rtol=2e-6)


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
    x = device.put(np.array([-1, 2], np.float32))

    assert_refused(ValueError, message, lambda: getattr(ck, name)(x, *arguments, out=x))

    assert device.get(x).tolist() == [-1, 2]


def test_wrong_types_are_refused(device):
    x = device.put(np.ones(4, np.float32))

    with pytest.raises(TypeError, match="x has dtype complex64; expected real numbers"):
        ck.relu(device.put(np.ones(4, np.complex64)))
    with pytest.raises(TypeError, match="alpha is an array; expected a number"):
        ck.elu(x, x)
    with pytest.raises(TypeError, match="gate is None"):
        ck.swiglu(x, gate=None)

"""LayerNorm and RMSNorm, alone and fused with a residual."""

import functools

import ml_dtypes
import numpy as np
import pytest

import cukern as ck
from cukern._skeletons.row_routes import SLAB_WIDTH
from tests.support.accuracy import assert_identical
from tests.support.arrays import (
    FLOATS,
    LAYOUTS,
    bfloat16,
    laid_out,
    name_of,
    random,
    shifted,
    sliced,
    transposed,
)
from tests.support.errors import assert_refused
from tests.support.norms import assert_is_norm
from tests.support.plans import SCOPES, features, first_width

each_norm = pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
each_scope = pytest.mark.parametrize("scope", SCOPES)


def run(device, name, *arrays, **options):
    result = getattr(ck, name)(*[a if a is None else device.put(a) for a in arrays], **options)
    return tuple(map(device.get, result)) if isinstance(result, tuple) else device.get(result)


def check(device, name, x, *parameters, dtype=None, **options):
    actual = run(device, name, x, *parameters, dtype=dtype, **options)

    assert actual.dtype == (dtype or x.dtype)
    assert_is_norm(actual, name, x, *parameters, **options)


def hard_rows(rng, width, dtype):
    """Finite rows that defeat a one-pass variance, an unscaled sum, or a rounded mean."""
    info = ml_dtypes.finfo(dtype)
    huge, tiny, spacing = float(info.max), float(info.smallest_normal), float(info.eps)
    noise, ramp = rng.uniform(-1, 1, width), np.linspace(0, 1, width)
    first, last = np.arange(width) == 0, np.arange(width) == width - 1
    alternating = (-1) ** np.arange(width)
    near_1234 = 1234 + 1024 * spacing * last
    rows = [
        noise,
        1000 * (1 + 16 * spacing * noise),
        huge * noise,
        huge * (1 - 8 * spacing * ramp),
        huge**0.5 * noise,
        tiny**0.5 * noise,
        0 * noise,
        0 * noise + 1234.56,
        0 * noise - huge,
        *[size * (alternating + mean) for size in (1.1, 1.7) for mean in (0.24, 0.99, 3.9)],
        near_1234,
        near_1234[::-1],
        np.where(first, huge, noise),
        np.where(last, -1e4, noise),
        # In a row of several chunks, these give each chunk a different mean or scale.
        1e4 * ramp + noise,
        noise * tiny ** (1 - ramp) * huge**ramp,
        np.where(ramp < 0.5, 0, noise * tiny**0.75),
        np.where(ramp < 0.5, huge / 2, noise),
    ]
    return np.array(rows).astype(dtype)


def faint_rows(rng, width, dtype):
    """Rows whose mean, or whose deviations from it, are subnormal."""
    tiny, spacing = float(ml_dtypes.finfo(dtype).smallest_normal), float(ml_dtypes.finfo(dtype).eps)
    noise = rng.uniform(-1, 1, width)
    rows = [noise, 2**8 * (1 + 4 * spacing * noise), np.arange(width) == width - 1]
    return (tiny * np.array(rows)).astype(dtype)


@each_norm
@each_float
@pytest.mark.parametrize("width", [1, 2, 31, 768, 4097])
def test_matches_the_definition(device, rng, name, dtype, width):
    x, weight, bias = (random(rng, shape, dtype) for shape in ((3, 5, width), width, width))

    check(device, name, x, weight, bias)


@each_norm
@each_float
@each_scope
def test_hard_rows_are_accurate(device, rng, name, dtype, scope):
    if scope == "Grid" and dtype.itemsize == 2 and not device.is_gpu:
        pytest.skip("is slow on the simulator, and computes as float32 does")
    x = hard_rows(rng, first_width(scope, dtype.itemsize), dtype)

    check(device, name, x)
    check(device, name, np.concatenate([x, faint_rows(rng, x.shape[1], dtype)]), eps=0)


@each_float
@pytest.mark.parametrize("scope", SCOPES[:3])
def test_faint_rows_with_eps_lose_no_more_than_underflow_takes(device, rng, dtype, scope):
    x = faint_rows(rng, first_width(scope, dtype.itemsize), dtype)

    check(device, "rms_norm", x)
    check(device, "layer_norm", x)


@each_norm
@pytest.mark.parametrize("scope", ["Block", "Grid"])
@pytest.mark.parametrize("eps", [1e-5, 0])
def test_hard_columns_are_accurate(device, rng, name, scope, eps):
    x = hard_rows(rng, first_width(scope, 4, rows_across=20), np.float32).T.copy()

    check(device, name, x, axis=0, eps=eps)


@each_norm
@pytest.mark.usefixtures("without_clusters")
def test_hard_rows_are_accurate_without_clusters(device, rng, name):
    check(device, name, hard_rows(rng, first_width("Cluster", 4), np.float32))


@each_norm
@pytest.mark.parametrize("eps", [1e-30, 1e-12, 1, 1e30])
def test_any_eps_is_honoured(device, rng, name, eps):
    check(device, name, hard_rows(rng, 96, np.float32), eps=eps)


@pytest.mark.parametrize("width", [23, 183, 767, 768])
def test_rows_of_two_values_do_not_pile_up_rounding_errors(device, rng, width):
    size, mean = rng.uniform(1, 2, (1000, 1)), rng.uniform(0, 1.2, (1000, 1))
    x = (size * ((-1) ** np.arange(width) + mean)).astype(np.float32)

    check(device, "layer_norm", x, np.full(width, 0.99, np.float32))


def test_a_mean_that_dwarfs_the_spread(device):
    actual = run(device, "layer_norm", np.float32([40000, 40001, 40002, 40003]))

    np.testing.assert_allclose(actual, [-1.341635, -0.447212, 0.447212, 1.341635], atol=1e-6)


def test_a_constant_row_gives_zeros(device):
    assert not run(device, "layer_norm", np.full(256, 1234, np.float32)).any()


def test_squares_do_not_overflow(device):
    assert (run(device, "rms_norm", np.full((1, 1024), 10000, np.float16)) == 1).all()
    np.testing.assert_allclose(run(device, "layer_norm", np.float32([1e30, -1e30])), [1, -1], 2e-7)


@each_norm
@each_scope
def test_a_nan_or_an_infinity_spoils_only_its_own_row(device, rng, name, scope):
    x = random(rng, (5, first_width(scope, 4)), np.float32)
    clean = run(device, name, x)
    x[1, -1], x[3, 0] = np.nan, np.inf

    actual = run(device, name, x)

    assert_identical(actual[::2], clean[::2])
    assert_is_norm(actual, name, x)


@each_norm
@pytest.mark.parametrize("given", [(True, False), (False, True)], ids=["weight", "bias"])
def test_weight_and_bias_are_each_optional(device, rng, name, given):
    x = random(rng, (4, 96), np.float32)

    check(device, name, x, *(random(rng, 96, np.float32) if flag else None for flag in given))


@each_norm
def test_weight_offset_is_added_to_the_weight_unrounded(device, rng, name):
    x, weight = random(rng, (4, 96), np.float32), (rng.normal(size=96) / 100).astype(bfloat16)

    check(device, name, x, weight, weight_offset=1)


def test_weight_offset_without_a_weight_scales_nothing(device, rng):
    check(device, "rms_norm", random(rng, (4, 96), np.float32), weight_offset=5.0)


@pytest.mark.parametrize("width", [96, 1001])
@pytest.mark.parametrize(
    "x, weight, bias, result",
    [
        (np.float16, np.float32, bfloat16, None),
        (bfloat16, np.float64, np.float16, np.float32),
        (np.float32, bfloat16, np.float32, np.float16),
        (np.float16, np.float16, np.float64, np.float64),
        (np.float64, np.float16, np.float32, bfloat16),
    ],
    ids=name_of,
)
def test_every_argument_has_its_own_dtype(device, rng, x, weight, bias, result, width):
    arrays = random(rng, (5, width), x), random(rng, width, weight), random(rng, width, bias)

    check(device, "layer_norm", *arrays, dtype=result)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, np.int32], ids=name_of)
def test_integers_become_the_float_that_holds_them(device, rng, dtype):
    x = random(rng, (5, 96), dtype)

    actual = run(device, "layer_norm", x)

    assert actual.dtype == np.result_type(dtype, np.float16)
    assert_is_norm(actual, "layer_norm", x)


@pytest.mark.parametrize("axis", [0, 1, -2, (1, 2, 3), (2, 3), (0, 2, 3), (3, 1), (0, 1, 2, 3), ()])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["NCHW", "NHWC"])
def test_any_axes_are_normalised_where_they_lie(device, rng, axis, order):
    x = laid_out(random(rng, (3, 70, 7, 9), np.float16), order=order)
    sizes = [x.shape[i] for i in sorted(np.atleast_1d(axis).astype(int) % 4)]

    check(device, "layer_norm", x, *(random(rng, sizes, np.float16) for _ in range(2)), axis=axis)


def test_rows_may_outnumber_a_grids_second_axis(device, rng):
    check(device, "layer_norm", random(rng, (1, 65536, 1, 4), np.float32))


@each_norm
@pytest.mark.parametrize("width", [7, 96, 1001, *(first_width(s, 2) for s in SCOPES[1:])])
def test_a_rows_bits_do_not_depend_on_the_batch(device, rng, name, width):
    x = random(rng, (67 if width < 2000 else 3, width), np.float16)
    x[1] = 1000 + x[1] / 2  # A neighbour that needs a second attempt.

    together = run(device, name, x, dtype=np.float32)

    assert_identical(run(device, name, x[::-1].copy(), dtype=np.float32), together[::-1])
    for row in (0, 1, -1):
        assert_identical(run(device, name, x[row].copy(), dtype=np.float32), together[row])


@pytest.mark.parametrize("lay", LAYOUTS, ids=name_of)
@pytest.mark.parametrize("width", [31, 96, 4097])
def test_a_rows_bits_do_not_depend_on_its_layout(device, rng, lay, width):
    x, weight = random(rng, (9, width), np.float32), random(rng, width, np.float32)

    actual = run(device, "layer_norm", lay(x), lay(weight), lay(weight))

    assert_identical(actual, run(device, "layer_norm", x, weight, weight))


@pytest.mark.parametrize("scope", SCOPES[1:])
def test_long_transposed_rows_keep_their_bits_in_place(device, rng, launches, scope):
    width = first_width(scope, 4) + SLAB_WIDTH
    x, residual = (random(rng, (9, width), np.float32) for _ in range(2))
    x[1], x[2] = x[1] + 1000, x[2] * 1e30  # These need a further pass.
    weight = random(rng, width, np.float32)
    expected = run(device, "add_layer_norm", x, residual, weight)
    pair = tuple(device.put(transposed(array)) for array in (x, residual))

    ck.add_layer_norm(*pair, device.put(weight), out=pair)

    assert "kAcross = true" in features(launches[-1:])
    for actual, wanted in zip(pair, expected):
        assert_identical(device.get(actual), wanted)


@pytest.mark.parametrize("inner", [(4, 50), (9, 3)], ids=str)
def test_a_residuals_layout_does_not_change_the_bits_along_another_axis(device, rng, inner):
    x, residual = (random(rng, (2, 100, *inner), np.float32) for _ in range(2))

    normed, total = run(device, "add_layer_norm", x, sliced(residual), axis=1)

    assert_identical(normed, run(device, "layer_norm", total, axis=1))


@pytest.mark.parametrize("which", ["x", "residual", "weight", "bias", "normed", "sum"])
def test_each_argument_may_start_at_an_odd_element(device, rng, which):
    arrays = {
        name: random(rng, (5, 768), np.float16) for name in ("x", "residual", "normed", "sum")
    }
    arrays |= {name: random(rng, 768, np.float16) for name in ("weight", "bias")}
    expected = run(
        device, "add_layer_norm", *(arrays[n] for n in ("x", "residual", "weight", "bias"))
    )
    arrays[which] = shifted(arrays[which])
    x, residual, normed, total, weight, bias = map(device.put, arrays.values())

    ck.add_layer_norm(x, residual, weight, bias, out=(normed, total))

    assert_identical(device.get(normed), expected[0])
    assert_identical(device.get(total), expected[1])


def test_heads_of_a_packed_array_are_normalised_in_place(device, rng):
    packed = random(rng, (4, 384), np.float16)
    on_device = device.put(packed)
    heads = on_device.reshape(4, 6, 64)[:, :2]
    expected = packed.copy()
    expected[:, :128] = run(device, "rms_norm", packed[:, :128].reshape(4, 2, 64)).reshape(4, 128)

    assert ck.rms_norm(heads, out=heads) is heads

    assert_identical(device.get(on_device), expected)


@pytest.mark.parametrize(
    "name, dtype, residual_dtype, width",
    [
        ("layer_norm", np.float16, np.float16, 31),
        ("layer_norm", np.float32, np.float32, 4097),
        ("layer_norm", np.float16, bfloat16, 768),
        ("layer_norm", np.float32, np.float16, 768),
        ("rms_norm", np.float64, np.float64, 768),
        ("rms_norm", bfloat16, np.float32, 4097),
        *[("rms_norm", bfloat16, bfloat16, first_width(scope, 2)) for scope in SCOPES],
    ],
    ids=name_of,
)
def test_fused_equals_unfused_bit_for_bit(device, rng, name, dtype, residual_dtype, width):
    x, residual = random(rng, (3, width), dtype), random(rng, (3, width), residual_dtype)
    weight, bias = random(rng, width, dtype), random(rng, width, dtype)
    promoted = dtype if dtype == residual_dtype else np.float32

    normed, total = run(device, f"add_{name}", x, residual, weight, bias)

    assert_identical(total, x.astype(promoted) + residual.astype(promoted))
    assert_identical(normed, run(device, name, total, weight, bias, dtype=dtype))


def test_the_sum_is_rounded_before_it_is_normalised(device):
    x, residual = np.array([[256, 256], [0.5, -0.25]], bfloat16)

    result = ck.add_layer_norm(device.put(x), device.put(residual))

    assert device.get(result.sum).tolist() == [256, 256]
    assert device.get(result.normed).tolist() == [0, 0]


@pytest.mark.parametrize("shape", [(96,), (5, 1), ()])
def test_the_residual_broadcasts(device, rng, shape):
    x, residual = random(rng, (2, 5, 96), np.float32), random(rng, shape, np.float32)

    normed, total = run(device, "add_rms_norm", x, residual)

    assert_identical(total, x + residual)
    assert_is_norm(normed, "rms_norm", total)


def test_a_scalar_residual_keeps_the_dtype(device, rng):
    x = random(rng, (5, 96), np.float16)

    normed, total = map(device.get, ck.add_rms_norm(device.put(x), 0.5))

    assert_identical(total, x + 0.5)
    assert_is_norm(normed, "rms_norm", total)


@each_scope
@pytest.mark.parametrize("swapped", [False, True])
def test_the_fused_norm_works_in_place(device, rng, scope, swapped):
    x, residual = random(rng, (2, 3, first_width(scope, 4) + 1), np.float32).copy()
    arrays = device.put(x.copy()), device.put(residual.copy())
    out = arrays[::-1] if swapped else arrays

    result = ck.add_layer_norm(*arrays, out=out)

    assert result.normed is out[0] and result.sum is out[1]
    assert_identical(device.get(result.sum), x + residual)
    assert_is_norm(device.get(result.normed), "layer_norm", x + residual)


@pytest.mark.parametrize("parameter", [2, 3], ids=["weight", "bias"])
def test_the_sum_may_replace_a_parameter(device, rng, parameter):
    x, residual, weight, bias = random(rng, (4, 64), np.float32)
    operands = [device.put(array.copy()) for array in (x, residual, weight, bias)]

    normed, total = ck.add_rms_norm(*operands, out=(operands[0], operands[parameter]))

    assert_identical(device.get(total), x + residual)
    assert_is_norm(device.get(normed), "rms_norm", x + residual, weight, bias)


def test_an_int_beyond_float64_is_refused(device):
    with pytest.raises(OverflowError, match="eps is an int too large"):
        ck.layer_norm(device.put(np.ones(8)), eps=10**400)


def test_out_may_hold_the_weight_or_a_transposed_input(device, rng):
    x = random(rng, (96, 96), np.float32)
    square = device.put(x)

    ck.rms_norm(square.T, square[0], out=square)

    assert_is_norm(device.get(square), "rms_norm", x.T, x[0])


def test_results_keep_the_inputs_memory_order(device, rng):
    x = transposed(random(rng, (4, 5, 6), np.float32))

    for result in run(device, "add_rms_norm", x, x.copy(), axis=1):
        assert result.strides == x.strides


def test_eps_and_weight_offset_are_run_time_values(device, rng, launches):
    x, weight = random(rng, (4, 96), np.float32), random(rng, 96, np.float32)

    for value in (0.5, 0.25):
        check(device, "rms_norm", x, weight, eps=value, weight_offset=value)

    assert launches[0].kernel == launches[1].kernel


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"eps": -1e-5}, ValueError, "eps is -1e-05; expected 0 or more"),
        ({"eps": np.nan}, ValueError, "eps is nan"),
        ({"eps": None}, TypeError, "eps is None"),
        ({"eps": "1e-5"}, TypeError, "eps is the text '1e-5'; expected an array or a number"),
        ({"eps": np.ones(1)}, TypeError, "eps is an array; expected a number"),
        ({"weight": np.ones(7)}, ValueError, r"weight has shape \(7,\).*expected \(8,\)"),
        ({"bias": np.ones((1, 8))}, ValueError, r"bias has shape \(1, 8\).*expected \(8,\)"),
        ({"weight": np.ones((8, 4)), "axis": (1, 0)}, ValueError, r"expected \(4, 8\)"),
        ({"weight": np.ones(8, np.int32)}, TypeError, "weight has dtype int32; expected float16"),
        ({"weight": 2.0}, TypeError, "weight is a scalar; expected an array"),
        ({"axis": 2}, np.exceptions.AxisError, "axis 2 is out of bounds"),
        ({"axis": (1, -1)}, ValueError, "repeated axis"),
        ({"axis": 1.0}, TypeError, "axis is 1.0; expected an integer"),
        ({"axis": True}, TypeError, "axis is True"),
        ({"axis": None}, TypeError, "axis is None"),
        ({"dtype": np.int32}, TypeError, "dtype is int32; expected float16"),
        ({"dtype": "nonsense"}, TypeError, "dtype is 'nonsense'"),
        ({"dtype": [1]}, TypeError, r"dtype is \[1\]"),
    ],
    ids=str,
)
def test_bad_options_are_refused(device, options, error, message):
    x, out = (device.put(np.ones((4, 8), np.float32)) for _ in range(2))
    options = {k: device.put(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    norm = functools.partial(ck.layer_norm, x, out=out)

    assert_refused(error, message, lambda: norm(**options), lambda: (norm(), norm(axis=1)))


def test_bad_arrays_are_refused(device):
    x, other = (device.put(np.ones((4, 8), np.float32)) for _ in range(2))

    assert_refused(TypeError, "residual is None", lambda: ck.add_rms_norm(x, None))
    assert_refused(np.exceptions.AxisError, "dimension 0", lambda: ck.rms_norm(x[0, 0, ...]))
    assert_refused(ValueError, "residual has shape", lambda: ck.add_rms_norm(x[0], x))
    assert_refused(TypeError, "a tuple of 2", lambda: ck.add_rms_norm(x, x, out=other))
    assert_refused(ValueError, "share memory", lambda: ck.add_rms_norm(x, x, out=(other, other)))

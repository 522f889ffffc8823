"""`fuse` against the same functions run unfused, and `combine=`."""

import functools
import math
import operator
import re
import sys
import types
import weakref
from typing import NamedTuple

import cloudpickle
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cukern as ck
from cukern._fusion.trace import Trace
from cukern._fusion.ufuncs import UFUNCS
from tests.support import arrays
from tests.support.accuracy import FLUSHED, assert_within_ulps
from tests.support.arrays import bfloat16, random
from tests.support.errors import assert_refused
from tests.support.expressions import ARITHMETIC, EXACT, ROUNDED, programs, run
from tests.support.norms import assert_is_norm
from tests.support.operations import ACTIVATIONS, GATED
from tests.support.plans import SCOPES, features, first_width

WIDE = [np.dtype(name) for name in ("bool", "i1", "u1", "i2", "i4", "u4", "i8", "u8", "f4", "f8")]


def on(device, function, *args, **kwargs):
    """What `function` gives for `args` on the device, fetched."""

    def put(arg):
        return device.put(arg) if isinstance(arg, np.ndarray) else arg

    def get(result):
        return [*map(get, result)] if isinstance(result, tuple | list) else device.get(result)

    return get(function(*map(put, args), **{name: put(arg) for name, arg in kwargs.items()}))


def assert_same(actual, expected, note=""):
    if isinstance(actual, list):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{note} result {index}")
        return
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), note
    if actual.dtype == bfloat16:
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(actual, expected, err_msg=note)


def assert_as_numpy(device, function, *args):
    with np.errstate(all="ignore"):
        expected = function(*args)
    assert_same(on(device, ck.fuse(function), *args), expected)


@pytest.fixture
def traces(monkeypatch):
    """A list that gains an entry whenever a function is traced."""
    seen, finish = [], Trace.finish
    monkeypatch.setattr(Trace, "finish", lambda *args: seen.append(1) or finish(*args))
    return seen


# ---- Random expressions


@given(st.data())
def test_random_expressions_have_numpys_bits(device, data):
    dtypes = data.draw(st.lists(st.sampled_from(WIDE), min_size=1, max_size=3))
    steps = data.draw(programs(dtypes, EXACT, allow=WIDE.__contains__))
    rng = np.random.default_rng(0)
    shapes = data.draw(st.permutations([(3, 37), (37,), (3, 1)]))
    inputs = [random(rng, shape, dtype) for shape, dtype in zip(shapes, dtypes)]

    assert_as_numpy(device, lambda *xs: run(steps, *xs)[-1], *inputs)


@given(st.data())
def test_every_step_of_a_random_expression_is_numpys_to_within_rounding(device, data):
    dtypes = data.draw(st.lists(st.sampled_from([np.dtype("f2"), *WIDE]), min_size=1, max_size=2))
    steps = data.draw(programs(dtypes, EXACT, ROUNDED, length=8))
    rng = np.random.default_rng(0)
    inputs = [random(rng, 64, dtype) for dtype in dtypes]

    results = on(device, ck.fuse(lambda *xs: run(steps, *xs)), *inputs)

    for step, actual in zip(steps, results, strict=True):
        expected = step([*inputs, *results])
        if step.function in ROUNDED[1] + ROUNDED[2]:
            assert actual.dtype == expected.dtype
            assert_within_ulps(actual, expected.astype(np.float64), 8, slack=FLUSHED)
        else:
            assert_same(actual, expected, repr(step))


FLOAT_CHAINS = programs(["f4"] * 2, ARITHMETIC, constants=[0.1, -3, 1.7], length=4)


@given(FLOAT_CHAINS, st.sampled_from([np.float16, bfloat16]))
def test_16_bit_expressions_are_computed_in_float32_and_rounded_once(device, steps, dtype):
    x, y = random(np.random.default_rng(0), (2, 64), dtype)

    actual = on(device, ck.fuse(lambda x, y: run(steps, x, y)[-1]), x, y)

    with np.errstate(over="ignore"):
        assert_same(actual, run(steps, x.astype("f4"), y.astype("f4"))[-1].astype(dtype))


@pytest.mark.parametrize("norm", [ck.layer_norm, ck.rms_norm])
@given(before=FLOAT_CHAINS, after=FLOAT_CHAINS)
@settings(max_examples=settings().max_examples // 2)
def test_random_work_around_a_norm_has_the_unfused_bits(device, norm, before, after):
    x, y = random(np.random.default_rng(0), (2, 3, 40), "f4")

    def chain(norm, x, y):
        return run(after, y, norm(run(before, y, x)[-1]))[-1]

    actual = on(device, ck.fuse(functools.partial(chain, norm)), x, y)

    assert_same(actual, chain(functools.partial(on, device, norm), x, y))


# ---- Each elementwise function


def _accepts(ufunc, dtype):
    try:
        ufunc.resolve_dtypes((dtype,) * ufunc.nin + (None,))
    except TypeError:
        return False
    return dtype.kind == "f" or ufunc not in (np.reciprocal, np.power)


@pytest.mark.parametrize("dtype", ["bool", "i1", "u4", "i8", "f2", "f4", "f8"])
def test_every_ufunc_on_special_values(device, rng, dtype):
    dtype = np.dtype(dtype)
    values = np.concatenate([arrays.special_values(dtype), random(rng, 6, dtype)])
    if dtype.kind == "f":
        values = np.concatenate([values, np.array([0.5, 1.5, -2.5, 3, -7], dtype)])
    if dtype == np.float32:
        values = values[~(np.abs(values) < FLUSHED) | (values == 0)]
    a, b = (grid.ravel() for grid in np.meshgrid(values, values))
    usable, wrong = [ufunc for ufunc in UFUNCS if _accepts(ufunc, dtype)], []

    for batch in (usable[:32], usable[32:]):
        fused = ck.fuse(lambda *xs, batch=batch: [f(*xs[: f.nin]) for f in batch])
        for ufunc, actual in zip(batch, on(device, fused, a, b), strict=True):
            with np.errstate(all="ignore"):
                expected = ufunc(*(a, b)[: ufunc.nin])
            if expected.dtype.kind != "f":
                assert_same(actual, expected, ufunc.__name__)
                continue
            assert actual.dtype == expected.dtype, ufunc
            try:
                assert_within_ulps(actual, expected.astype(np.float64), 8, slack=FLUSHED)
            except AssertionError as error:
                wrong.append(f"{ufunc.__name__}: {error}")

    assert not wrong, "\n".join(wrong)


def test_subnormals_are_seen_where_they_change_the_result(device):
    x = np.array([1e-45, -1e-45, 3e-39, -3e-39], np.float32)

    def exact(x):
        return [x + x, x * 2, x / 0.5, -x, abs(x), x > 0, np.sign(x), np.floor(x), np.ceil(x)]

    def steep(x):
        return [f(abs(x)) for f in (np.sqrt, np.cbrt, np.log, np.log2, np.log10)]

    assert_as_numpy(device, exact, x)
    for actual, expected in zip(on(device, ck.fuse(steep), x), steep(x.astype(np.float64))):
        assert_within_ulps(actual, expected, 4)


def test_integers_compare_exactly_whatever_their_dtypes(device):
    signed = np.array([-1, 0, 2**53, 2**63 - 1, -(2**63)])
    unsigned = np.array([2**64 - 1, 0, 2**53 + 1, 2**63 - 1, 2**63], np.uint64)
    small = np.array([0, 1, 44, 254, 255], np.uint8)

    def compare(a, b, c):
        pairs = [(a, b), (b, a), (c, 300), (-1, c), (b, 2**63)]
        return [f(*pair) for f in (operator.lt, operator.le, operator.eq) for pair in pairs]

    assert_as_numpy(device, compare, signed, unsigned, small)


def test_16_bit_floats_compare_as_they_would_be_stored(device):
    x = np.array([0.1, 0.05, 0.2], np.float16)

    assert_as_numpy(device, lambda x: (x == 0.1, abs(x) > 0.2, np.maximum(x, 0.1) == 0.1), x)


def test_powers(device):
    x, n = np.array([0.25, 4, 9, 0], np.float32), np.array([-3, 0, 2, 100], np.int8)

    assert_as_numpy(device, lambda x, n: (x**2, x**3, x**0.5, n**2, n**2.0, n**5, n**0), x, n)


def test_astype(device):
    x = np.array([1 + 2**-12, -2.7, 300.5, np.nan, -np.inf], np.float32)

    rounded, whole = on(device, ck.fuse(lambda x: (x.astype("f2") - x, x.astype(np.int8))), x)

    with np.errstate(invalid="ignore"):
        assert_same(rounded, x.astype("f2") - x)
    assert_same(whole, np.array([1, -2, 127, 0, -128], np.int8))


def test_bfloat16_promotes_as_float16_does(device):
    x, h, n = np.array([1.5], bfloat16), np.array([2], np.float16), np.array([3], np.int8)

    results = on(device, ck.fuse(lambda x, h, n: (x * 2.0, x + n, x + h, x / np.int32(3))), x, h, n)

    assert [r.dtype for r in results] == [bfloat16, bfloat16, np.float32, np.float64]
    assert [r.item() for r in results] == [3, 4.5, 3.5, 0.5]


def test_activations_have_their_own_bits(device, rng):
    x = 3 * random(rng, 64, "f4")

    def each(x):
        plain = [row({"x": x, **row.settings[-1]}) for row in ACTIVATIONS]
        return [*plain, *(row.function(x, gate=x) for row in GATED)]

    assert_same(on(device, ck.fuse(each), x), on(device, each, x))


def test_clip_where_and_augmented_assignment(device, rng):
    def update(x, y):
        total = alias = x * 2
        copy = total.clip()
        total += y
        return alias, copy, np.clip(x, -0.5, 0.5), x.clip(max=0), np.where(x, 1.0, x)

    assert_as_numpy(device, update, random(rng, 9, "f4"), random(rng, 9, "f4"))


@pytest.mark.parametrize("dtype", ["i1", "u1", "u8"])
def test_clip_takes_bounds_past_the_range_of_integers(device, dtype):
    x = np.array([0, 5, 127], dtype)
    fused = ck.fuse(lambda x, low, high: (x.clip(-300, 2**70), np.clip(x, low, high)))

    for bounds in [(1, 6), (-300, 6), (1, 2**70), (2, 7)]:
        assert_same(on(device, fused, x, *bounds), (x, np.clip(x, *bounds)))


def test_a_used_function_can_be_pickled_and_its_copy_is_never_stale(device):
    x, shift = np.arange(3, dtype="f4"), 1
    fused = ck.fuse(lambda x: x + shift)
    for _ in range(3):
        on(device, fused, x)

    copy = cloudpickle.loads(cloudpickle.dumps(fused))
    outer = ck.fuse(lambda x: (copy(x) * 2,))

    assert_same(on(device, outer, x), ((x + 1) * 2,))
    copy.__wrapped__.__closure__[0].cell_contents = 5
    assert_same(on(device, outer, x), ((x + 5) * 2,))


@pytest.mark.parametrize("layout", arrays.LAYOUTS, ids=arrays.name_of)
def test_layouts(device, rng, layout):
    x, y = random(rng, (2, 17, 40), "f4")

    assert_as_numpy(device, lambda x, y: (x * y + 1, x > y), layout(x), y)


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_0d_and_empty_arrays(device, shape):
    assert_as_numpy(device, lambda x: x * 2, np.ones(shape, np.float32))


# ---- Results


def test_results_of_different_shapes_each_get_their_own(device, rng, launches):
    def outer(column, row):
        small = column + 1
        return small, small * row, column - row, row * 2

    assert_as_numpy(device, outer, random(rng, (5, 1), "f2"), random(rng, 7, "f2"))
    assert len(launches) == 3


def test_results_keep_their_containers(device):
    class Pair(NamedTuple):
        first: object
        second: object

    x = device.put(np.ones(3, np.float32))

    result = ck.fuse(lambda x: {"pair": Pair(y := x * 2, None), "list": [y, (x,)]})(x)

    assert type(result["pair"]) is Pair
    assert result["pair"].second is None
    assert result["list"][0] is result["pair"].first
    assert device.get(result["list"][0]).tolist() == [2, 2, 2]
    assert device.get(result["list"][1][0]).tolist() == [1, 1, 1]


def test_a_fused_function_inside_another_is_inlined_and_still_rounds(device, launches):
    x, y = np.array([256], bfloat16), np.array([0.5], bfloat16)
    add = ck.fuse(lambda x, y: x + y)

    results = on(device, ck.fuse(lambda x, y: (add(x, y) - x, x + y - x)), x, y)

    assert [r.item() for r in results] == [0, 0.5]
    assert len(launches) == 1


# ---- Norms


@pytest.mark.parametrize("scope", SCOPES)
def test_add_and_norm_equal_add_rms_norm_bit_for_bit(device, rng, launches, scope):
    width = first_width(scope, 2)
    x, residual, weight = *random(rng, (2, 2, width), bfloat16), random(rng, width, bfloat16)

    @ck.fuse
    def block(x, residual, weight):
        total = x + residual
        return ck.rms_norm(total, weight), total

    actual = on(device, block, x, residual, weight)

    assert f"Scope::k{scope}" in features(launches)
    assert_same(actual, on(device, ck.add_rms_norm, x, residual, weight))


def test_add_layer_norm_rounds_its_sum_even_if_that_is_not_returned(device):
    x, residual = np.array([256, 256], bfloat16), np.array([0.5, -0.25], bfloat16)

    def both(x, r):
        return ck.add_layer_norm(x, r).normed

    assert on(device, ck.fuse(both), x, residual).tolist() == [0, 0]
    assert on(device, ck.fuse(lambda x, r: ck.layer_norm(x + r)), x, residual).tolist() == [1, -1]


def test_scale_and_shift_broadcast_around_a_norm(device, rng, launches):
    x, (scale, shift) = random(rng, (2, 5, 96), "f4"), random(rng, (2, 2, 1, 96), "f4")
    modulate = ck.fuse(lambda x, a, b, eps: ck.layer_norm(x, axis=2, eps=eps / 2) * (1 + a) + b)

    actual = on(device, modulate, x, scale, shift, 0.5)

    assert len(launches) == 1
    assert_same(actual, on(device, ck.layer_norm, x, eps=0.25) * (1 + scale) + shift)


def test_gated_rms_norm(device, rng):
    (x, gate), weight = random(rng, (2, 3, 1280), "f4"), random(rng, 1280, "f4")
    gated = ck.fuse(lambda x, gate, weight: (ck.rms_norm(x, weight + 1) * ck.silu(gate), gate))

    actual = on(device, gated, x, gate, weight)

    normed = on(device, ck.rms_norm, x, weight + 1)
    assert_same(actual, [normed * on(device, ck.silu, gate), gate])


@pytest.mark.parametrize("lay", [np.array, arrays.transposed], ids=arrays.name_of)
# So few rows as seven are stored through slabs, if they are transposed.
@pytest.mark.parametrize("shape", [(7, 700), (70, 700), (70, 8192)], ids=str)
def test_several_results_after_a_norm_may_each_read_its_input_again(device, rng, lay, shape):
    x, y = (lay(random(rng, shape, "f4")) for _ in range(2))

    def several(norm, x, y):
        normed = norm(x + y)
        return (last := normed * x), normed - x, last, normed + y

    actual = on(device, ck.fuse(functools.partial(several, ck.rms_norm)), x, y)

    assert_same(actual, several(functools.partial(on, device, ck.rms_norm), x, y))


@pytest.mark.parametrize("scope", ["Warp", "Grid"])
def test_results_of_different_shapes_around_a_norm(device, rng, scope):
    x, column = random(rng, first_width(scope, 4), "f4"), random(rng, (2, 1), "f4")

    def spread(norm, x, column):
        return column + 1, (normed := norm(x)), normed * column, column * 2

    actual = on(device, ck.fuse(functools.partial(spread, ck.rms_norm)), x, column)

    assert_same(actual, spread(functools.partial(on, device, ck.rms_norm), x, column))


# ---- Searches


@pytest.mark.parametrize("name", ["nonzero", "argwhere", "flatnonzero", "count_nonzero"])
def test_search_of_an_expression(device, rng, name):
    x, limits = random(rng, (5, 300), "f2"), abs(random(rng, 300, "f2"))
    search = getattr(np, name)

    for function in (search, getattr(ck, name)):
        fused = ck.fuse(lambda x, limits, t, f=function: f((abs(x) > t) & (x < limits)))
        assert_same(on(device, fused, x, limits, 0.7), search((abs(x) > 0.7) & (x < limits)))


def test_search_options(device):
    x = np.array([[0, 7, 1], [3, 0, 9]])
    first = ck.fuse(lambda x, size: ck.nonzero(x > 1, size=size, return_count=True))
    counts = ck.fuse(lambda x: ck.count_nonzero(x > 1, axis=1))

    (rows, columns), count = on(device, first, x, 4)

    assert (rows.tolist(), columns.tolist(), count.item()) == ([0, 1, 1, -1], [1, 0, 2, -1], 3)
    assert on(device, first, x, 1)[0][1].tolist() == [1]
    assert [axis.tolist() for axis in on(device, first, x[1], 2)[0]] == [[0, 2]]
    assert on(device, counts, x).tolist() == [1, 2]


# ---- Numbers, and what a function captures

ONES = np.ones(4, np.float32)
GAIN = 2.0


def _amplify(x):
    return x * GAIN


def test_a_new_value_of_an_argument_is_neither_traced_nor_compiled(device, launches, traces):
    fused = ck.fuse(lambda x, a, *, n: x * (-a / 2 + n) if isinstance(a, float) else None)

    for a, n in [(1.0, 1), (3.0, 5), (-0.5, 2**40)]:
        assert_same(on(device, fused, ONES, a, n=n), ONES * (-a / 2 + n))

    assert len(traces) == len({launch.kernel for launch in launches}) == 1


def test_python_may_do_anything_with_a_number(device, launches, traces):
    def function(x, n):
        return x * (math.sqrt(n) + n**-1 + np.exp2(n).item() + [5, 6, 7][n % 3] + (n > 2))

    fused = ck.fuse(function)
    for n in [1, 4, 9, 4, 1]:
        assert_same(on(device, fused, ONES, n), function(ONES, n))

    assert len({launch.kernel for launch in launches}) == 1


def test_a_trace_that_read_a_number_or_a_shape_is_kept_for_that_one(device, traces):
    fused = ck.fuse(lambda x, a: x * (math.copysign(1, a) * x.shape[-1]))

    for width, a, expected in 2 * [(4, 0.0, 4), (4, -0.0, -4), (8, 0.0, 8)]:
        assert on(device, fused, np.ones(width, "f4"), a)[0] == expected

    assert len(traces) == 3


def test_other_arguments_select_a_trace(device, traces):
    fused = ck.fuse(lambda x, f, on, y=None: f(x) if on is True and y is None else x + y)

    for _ in range(2):
        assert on(device, fused, ONES, np.negative, True)[0] == -1
        assert on(device, fused, ONES, _amplify, True)[0] == 2
        assert on(device, fused, ONES, _amplify, "no", ONES * 3)[0] == 4

    assert len(traces) == 3


def _global(patch):
    return lambda x: x * GAIN, functools.partial(patch.setitem, globals(), "GAIN")


def _helpers_global(patch):
    return lambda x: _amplify(x), _global(patch)[1]


def _fused_helpers_global(patch):
    inner = ck.fuse(_amplify)
    return lambda x: inner(x), _global(patch)[1]


def _global_in_a_comprehension(patch):
    return lambda x: [x * GAIN for _ in "a"][0], _global(patch)[1]  # noqa: RUF015


def _module_attribute(patch):
    module = sys.modules[__name__]
    return lambda x: x * module.GAIN, _global(patch)[1]


def _closure(patch):
    gain = 2.0

    def change(value):
        nonlocal gain
        gain = value

    return lambda x: x * gain, change


def _attribute(patch):
    model = types.SimpleNamespace(config=types.SimpleNamespace(gain=2.0))
    return lambda x: x * model.config.gain, functools.partial(setattr, model.config, "gain")


def _default(patch):
    def helper(x, gain=2.0):
        return x * gain

    return lambda x: helper(x), lambda value: setattr(helper, "__defaults__", (value,))


def _item(patch):
    config = {"gain": 2.0}
    return lambda x: x * config["gain"], functools.partial(config.__setitem__, "gain")


def _alias(patch):
    config = types.SimpleNamespace(gain=2.0)
    return lambda x, c=config: x * c.gain, functools.partial(setattr, config, "gain")


def _import(patch):
    def function(x):
        from tests.test_fusion import GAIN

        return x * GAIN

    return function, _global(patch)[1]


def _method(patch):
    class Layer:
        gain = 2.0

        def forward(self, x):
            return x * self.gain

    return Layer().forward, functools.partial(setattr, Layer, "gain")


GUARDED = [_global, _helpers_global, _fused_helpers_global, _global_in_a_comprehension]
GUARDED += [_module_attribute, _closure, _attribute, _default]


@pytest.mark.parametrize("case", [*GUARDED, _item, _alias, _import, _method])
def test_a_changed_number_is_never_stale(device, monkeypatch, launches, traces, case):
    function, change = case(monkeypatch)
    fused = ck.fuse(function)

    assert [on(device, fused, ONES)[0] for _ in range(3)] == [2, 2, 2]
    change(5.0)
    assert [on(device, fused, ONES)[0] for _ in range(3)] == [5, 5, 5]

    assert len(traces) == (2 if case in GUARDED else 6)
    assert len({launch.kernel for launch in launches}) == 1


def test_a_fused_method_sees_its_instance(device):
    class Layer:
        @ck.fuse
        def forward(self, x):
            return x * self.gain

    layer = Layer()
    for layer.gain in (2.0, 3.0):
        assert on(device, layer.forward, ONES)[0] == layer.gain


def test_numbers_are_checked_at_every_call(device):
    x, n = device.put(ONES), device.put(np.ones(4, np.uint8))
    norm, add = ck.fuse(lambda x, eps: ck.rms_norm(x, eps=eps)), ck.fuse(operator.add)
    norm(x, 0.1), add(n, 255)

    assert_refused(ValueError, "eps is -1.0", lambda: norm(x, -1.0))
    assert_refused(OverflowError, "256, which does not fit uint8", lambda: add(n, 256))


def test_a_thousand_operations(device):
    def iterate(x):
        for _ in range(500):
            x = x * 0.99 + 0.125
        return x

    assert_as_numpy(device, iterate, np.arange(4, dtype=np.float64))


def test_source_holds_nothing_of_the_users(device):
    @ck.fuse
    def secret_name(secret_array, secret_text):
        """secret_documentation"""
        return ck.silu(secret_array) * 12345.678

    source = secret_name.source(device.put(ONES), secret_text="secret")

    assert "__global__" in source
    assert "silu<float>" in source
    assert not re.search("secret|12345", source)
    assert (secret_name.__name__, secret_name.__doc__) == ("secret_name", "secret_documentation")


# ---- Refusals


def _add_to_argument(x):
    x += 1
    return x


def _add_float_to_integer(x):
    n = x.astype(np.int32)
    n += x
    return n


REFUSALS = [
    (lambda x: x if x > 0 else -x, TypeError, "cannot branch on an array"),
    (lambda x: max(x, 0), TypeError, "cannot branch on an array"),
    (lambda x: x * math.exp(x), TypeError, "no values to convert"),
    (lambda x: np.asarray(x), TypeError, "no values to convert"),
    (lambda x: x[0], TypeError, "cannot index"),
    (lambda x: x.sum(), AttributeError, "has no sum"),
    (lambda x: np.sum(x), TypeError, "numpy.sum cannot be fused"),
    (lambda x: np.add.reduce(x), TypeError, "numpy.add.reduce cannot be fused"),
    (lambda x: np.add(x, 1, dtype="f8"), TypeError, "numpy.add with dtype= cannot be fused"),
    (lambda x: x @ x, TypeError, "matmul cannot be fused"),
    (lambda x: ck.pad(x, 1), TypeError, "pad cannot be fused"),
    (lambda x: ck.embedding_rms_norm(x, x), TypeError, "embedding_rms_norm cannot be fused"),
    (lambda x: ck.relu(x, out=x), TypeError, "out is given to relu"),
    (_add_to_argument, TypeError, "cannot write to an argument"),
    (_add_float_to_integer, TypeError, "an array of int32 cannot hold"),
    (lambda x: x + ONES, TypeError, "pass it as an argument"),
    (lambda x: ONES * x, TypeError, "pass it as an argument"),
    (lambda x: ck.rms_norm(x, ONES), TypeError, "pass it as an argument"),
    (lambda x: (x, ONES), TypeError, "pass it as an argument"),
    (lambda x: x * 1j, TypeError, "has type complex"),
    (lambda x: x & 1, TypeError, "expected bool or integers"),
    (lambda x: (x > 0) - (x > 1), TypeError, "boolean subtract"),
    (lambda x: x.astype("c8"), TypeError, "astype is complex64"),
    (lambda x: 2 ** x.astype("i4"), TypeError, "may be negative"),
    (lambda x: x.astype("i4") ** -1, ValueError, "is -1; expected 0 or more"),
    (lambda x: ck.elu(x, alpha=x), TypeError, "alpha is an array"),
    (lambda x: ck.rms_norm(ck.layer_norm(x)), ValueError, "rms_norm follows a norm"),
    (lambda x: ck.rms_norm(x, axis=0), ValueError, "expected the last axis"),
    (lambda x: ck.rms_norm(x, x), ValueError, r"weight has shape \(2, 4\).*expected \(4,\)"),
    (lambda x: ck.layer_norm(x, bias=1.0), ValueError, r"bias has shape \(\)"),
    (lambda x: ck.argwhere(ck.rms_norm(x)), ValueError, "argwhere follows a norm"),
    (lambda x: (ck.argwhere(x), x + 1), ValueError, "can return nothing else"),
    (lambda x: ck.argwhere(x) + 1, TypeError, "can only be returned"),
    (lambda x: ck.quantize_rows(x, "int8").scale * 2, TypeError, "can only be returned"),
    (lambda x: [ck.quantize_rows(x, "int8") for _ in "ab"], ValueError, "follows a quantize"),
    (lambda x: None, ValueError, "returned 0 arrays"),
    (lambda x: 1.0, TypeError, "result has type float"),
    (lambda x: [x + n for n in range(33)], ValueError, "returned 33 arrays"),
    (lambda x: sum([x] * 1001, x), ValueError, "at most 1,000 operations"),
    (lambda x: sum(range(300), x), ValueError, "at most 256 arguments and constants"),
]


@pytest.mark.parametrize(("function", "error", "message"), REFUSALS)
def test_refusals(device, launches, function, error, message):
    fused, x = ck.fuse(function), device.put(np.ones((2, 4), np.float32))

    assert_refused(error, message, lambda: fused(x))
    assert not launches


def test_at_most_32_arrays(device):
    total, x = ck.fuse(lambda *xs: sum(xs)), device.put(ONES)

    assert device.get(total(*[x] * 32))[0] == 32
    assert_refused(ValueError, "at most 32 arrays", lambda: total(*[x] * 33))


def test_shapes_are_checked_for_each_call(device):
    fused = ck.fuse(lambda x, y, weight: ck.add_rms_norm(x * weight, y, weight))
    x, row, short = (device.put(np.ones(shape, np.float32)) for shape in [(2, 4), 4, 1])
    fused(x, row, row)

    assert_refused(ValueError, r"weight has shape \(1,\)", lambda: fused(x, row, short))
    assert_refused(ValueError, r"residual has shape \(2, 4\)", lambda: fused(row, x, row))
    assert_refused(ValueError, "do not broadcast", lambda: fused(x[:, :3], row, row))


def test_a_captured_device_array_is_refused(device):
    x = device.put(ONES)

    assert_refused(TypeError, "pass it as an argument", lambda: ck.fuse(lambda y: x * y)(x))


def test_a_stand_in_cannot_outlive_its_call(device):
    kept, x = [], device.put(ONES)
    ck.fuse(lambda x: kept.append(x) or x * 2)(x)

    assert_refused(TypeError, "outside that call", lambda: kept[0] + 1)
    assert_refused(TypeError, "outside that call", lambda: ck.fuse(lambda x: x + kept[0])(x))


# ---- Libraries


@ck.fuse
def _halve(x, divisor):
    return (x / divisor).astype(x.dtype)


def test_lists_and_foreign_arrays(device):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    assert _halve([2.0, 5.0], 2).tolist() == [1, 2.5]
    assert device.get(_halve(Foreign(device.put(ONES)), 2)).tolist() == [0.5] * 4


def test_pytorch(device):
    torch = pytest.importorskip("torch")
    x = torch.ones(4, dtype=torch.bfloat16, device="cuda" if device.is_gpu else "cpu")
    trained = x.clone().requires_grad_()

    assert torch.equal(_halve(x, 2), x / 2)
    assert ck.fuse(lambda x: x * (x.dtype == torch.bfloat16))(x).tolist() == [1] * 4
    assert_refused(RuntimeError, "has no gradient", lambda: _halve(trained, 2))
    assert_refused(TypeError, "PyTorch's tanh", lambda: ck.fuse(torch.tanh)(x))
    assert_refused(TypeError, "pass it as an argument", lambda: ck.fuse(lambda y: x * y)(x))
    with torch.no_grad():
        assert torch.equal(_halve(trained, 2), x / 2)


def test_jax():
    jax = pytest.importorskip("jax")
    x = jax.numpy.ones(4, "float16")

    for function in (_halve, jax.jit(_halve)):
        result = function(x, 2.0)
        assert isinstance(result, jax.Array)
        assert_same(np.asarray(result), np.full(4, 0.5, "f2"))


def test_dask_is_refused():
    x = pytest.importorskip("dask.array").ones(4)

    assert_refused(TypeError, "does not take Dask arrays", lambda: _halve(x, 2))


# ---- combine=


@pytest.fixture
def lookup(device, rng):
    """Two tables and their ids on the device, and the gathered rows in float64."""
    tables, ids = random(rng, (2, 9, 64), "f2"), [rng.integers(0, 9, (3, 5)), np.arange(5)]
    rows = [table[each].astype(np.float64) for table, each in zip(tables, ids)]
    return [*map(device.put, tables)], [*map(device.put, ids)], rows


@pytest.mark.parametrize(
    "name, gain",
    [("embedding_layer_norm", 27.7), ("embedding_rms_norm", 3.0)],
)
def test_combine_replaces_the_sum(device, lookup, launches, traces, name, gain):
    tables, ids, (tokens, positions) = lookup

    def embed(scale):
        return getattr(ck, name)(tables, ids, combine=lambda t, p: t * scale + p, mode="fill")

    for scale in [gain, gain / 50] * 2:
        assert_is_norm(device.get(embed(scale)), name, tokens * scale + positions)

    assert len(traces) == 2
    assert len({launch.kernel for launch in launches}) == 1


def test_combine_still_checks_ids(device, lookup):
    tables, (tokens, _), _ = lookup
    ids = [tokens, device.put(np.array([0, 9, 1, 2, 3]))]
    embed = functools.partial(ck.embedding_rms_norm, tables, ids, combine=np.maximum)

    assert_refused(IndexError, r"indices\[1\] has the id 9", embed)
    assert np.isnan(device.get(embed(mode="fill"))).all((0, 2)).tolist() == [0, 1, 0, 0, 0]


def test_combine_follows_an_object_and_does_not_keep_it_alive(device, lookup):
    class Model:
        def embed(self):
            return ck.embedding_rms_norm(*lookup[:2], combine=lambda t, p: t * self.scale + p)

    model, (tokens, positions) = Model(), lookup[2]
    for model.scale in (2.0, 3.0):
        assert_is_norm(device.get(model.embed()), "rms_norm", tokens * model.scale + positions)

    alive = weakref.ref(model)
    del model
    assert alive() is None


@pytest.mark.parametrize(
    ("combine", "error", "message"),
    [
        ("sum", TypeError, "expected a callable"),
        (lambda t, p: (t, p), ValueError, "must return one array"),
        (lambda t, p: t * 2, ValueError, r"does not use the row of tables\[1\]"),
        (lambda t, p: ck.rms_norm(t) + p, ValueError, "combine uses rms_norm"),
    ],
)
def test_combine_refusals(lookup, combine, error, message):
    assert_refused(error, message, lambda: ck.embedding_rms_norm(*lookup[:2], combine=combine))


def test_combine_has_no_gradient():
    torch = pytest.importorskip("torch")
    table, ids = torch.ones(3, 4, requires_grad=True), torch.arange(3)

    with pytest.raises(RuntimeError, match="has no gradient"):
        ck.embedding_rms_norm(table, ids, combine=np.square)

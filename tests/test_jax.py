"""JAX arrays: eagerly, under JAX's transformations, and beside other libraries' arrays."""

import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cukern as ck
from cukern._detours.jax import eager, primitive
from tests.support.interop import (
    ALL_CALLS,
    BFLOAT16,
    BIAS,
    BITS,
    CALLS,
    IDS,
    MASK,
    OPTION_TO_USE,
    WAITING_CALLS,
    WEIGHT,
    X,
    Y,
    as_tuple,
    assert_same_bits,
)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request):
    return jax.devices(request.param)[0]


@pytest.fixture
def put(place):
    return partial(jax.device_put, device=place)


def assert_matches(actual, expected, place):
    """`actual` is JAX's version, on `place`, of what NumPy arrays gave."""
    for result, wanted in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert isinstance(result, jax.Array)
        assert result.devices() == {place}
        narrow = jax.dtypes.canonicalize_dtype(wanted.dtype)
        assert_same_bits(np.asarray(result), wanted.astype(narrow))


@contextmanager
def compilations():
    """A list that gains an entry for each program that JAX lowers."""
    seen = []
    handler = logging.Handler()
    handler.emit = lambda record: (
        record.getMessage().startswith("Compiling") and seen.append(record)
    )
    logging.getLogger("jax").addHandler(handler)
    try:
        with jax.log_compiles():
            yield seen
    finally:
        logging.getLogger("jax").removeHandler(handler)


@pytest.mark.parametrize("name", ALL_CALLS)
def test_eager_call_matches_numpy(name, place, put):
    function, *arrays = ALL_CALLS[name]

    assert_matches(function(*map(put, arrays)), function(*arrays), place)


@pytest.mark.parametrize("name", CALLS)
def test_jit_matches_numpy_on_each_new_input(name, place, put):
    function, *arrays = CALLS[name]
    jitted = jax.jit(function)

    for inputs in (arrays, [x[::-1].copy() for x in arrays], arrays):
        assert_matches(jitted(*map(put, inputs)), function(*inputs), place)


@pytest.mark.no_gpu
def test_route_that_cpu_arrays_take_where_there_is_a_gpu(monkeypatch):
    for module in (eager, primitive):
        monkeypatch.setattr(module, "simulates", lambda: False)
    monkeypatch.setattr(eager, "_program", eager._program.__wrapped__)

    for function, *arrays in (CALLS["add_rms_norm"], CALLS["count_nonzero"]):
        for run in (function, jax.jit(lambda *arrays, f=function: f(*arrays))):
            assert_matches(run(*map(jnp.asarray, arrays)), function(*arrays), jax.devices()[0])


def test_chain_in_a_loop_is_right_at_every_replay(place, put):
    """It is long enough for XLA to record it as a CUDA graph."""

    def step(x):
        for slope in (0.5, 0.25, 0.125):
            x = ck.layer_norm(ck.leaky_relu(x, slope), WEIGHT, BIAS)
        return x

    once = jax.jit(step)
    thrice = jax.jit(lambda x: jax.lax.fori_loop(0, 3, lambda _, x: step(x), x))

    for x in (X, Y, X, X + Y, X):
        assert_matches(once(put(x)), step(x), place)
        assert_matches(thrice(put(x)), step(step(step(x))), place)


def test_plan_of_several_launches_gets_its_scratch(place, put, rng):
    mask = rng.random(70_000) < 0.001

    indices, count = jax.jit(partial(ck.flatnonzero, size=20, return_count=True))(put(mask))

    assert_matches((indices, count), (np.flatnonzero(mask)[:20], np.sum(mask)), place)
    assert_matches(ck.count_nonzero(put(mask)), np.sum(mask), place)


def test_fused_function_runs_eagerly_and_under_jit_and_vmap(place, put):
    @ck.fuse
    def block(x, residual, weight):
        total = x + residual
        return ck.rms_norm(total, weight), total

    expected = block(X, Y, WEIGHT)

    for function in (block, jax.jit(block), jax.vmap(block, (0, 0, None))):
        assert_matches(function(put(X), put(Y), put(WEIGHT)), expected, place)


def test_float8_result(place, put):
    values, scale = jax.jit(lambda x: ck.quantize_rows(x, jnp.float8_e4m3fn))(put(X))

    expected, expected_scale = ck.quantize_rows(X, jnp.float8_e4m3fn)
    assert values.dtype == jnp.float8_e4m3fn
    assert np.asarray(values).tobytes() == expected.tobytes()
    assert_matches(scale, expected_scale, place)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_empty_and_0d_arrays(wrap, place, put):
    for x in (np.zeros((0, 3), np.float32), np.array(-2, np.float32)):
        assert_matches(wrap(ck.relu)(put(x)), np.maximum(x, 0), place)
    assert_matches(ck.argwhere(put(np.zeros((6, 32), bool))), np.zeros((0, 2), int), place)


def test_new_scalar_compiles_nothing():
    put, place = jnp.asarray, jax.devices()[0]
    x = put(X[:5])
    with compilations() as first:
        ck.rms_norm(x, eps=0.5)
    with compilations() as later:
        results = {eps: ck.rms_norm(x, eps=eps) for eps in (0.25, 1.0, 4.0)}

    assert (len(first), len(later)) == (1, 0)
    for eps, result in results.items():
        assert_matches(result, ck.rms_norm(X[:5], eps=eps), place)


def test_new_count_compiles_nothing(place, put):
    masks = [limit > BITS for limit in (10, 20, 30, 40)]
    inputs = [put(mask) for mask in masks]
    ck.nonzero(inputs[0])

    with compilations() as seen:
        results = [ck.nonzero(x) for x in inputs]

    assert not seen
    for result, mask in zip(results, masks):
        assert_matches(result, np.nonzero(mask), place)


def test_threads_keep_their_own_scalars(place, put):
    x = put(X)
    slopes = [n / 64 for n in range(1, 65)]

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(partial(ck.leaky_relu, x), slopes))

    for slope, result in zip(slopes, results):
        assert_matches(result, np.where(X > 0, X, X * np.float32(slope)), place)


def test_scalars_that_compare_equal_stay_apart_in_one_program(put):
    both = jax.jit(lambda x: (ck.threshold(x, 9.0, 0.0), ck.threshold(x, 9.0, -0.0)))

    plus, minus = both(put(X))

    assert not np.signbit(plus).any()
    assert np.signbit(minus).all()


def test_concrete_arrays_inside_jit_keep_their_scalars(place, put):
    x = put(X)
    jitted = jax.jit(lambda y: ck.leaky_relu(x, 0.5) + y)
    jitted(put(Y))
    ck.leaky_relu(x, 0.125)

    assert_matches(jitted(put(Y)), ck.leaky_relu(X, 0.5) + Y, place)


@pytest.mark.gpu
def test_eager_call_does_not_wait_for_the_gpu():
    slow = jax.jit(lambda a: jax.lax.fori_loop(0, 50, lambda _, a: a @ a, a, unroll=True))
    identity = jnp.eye(8192, dtype=jnp.float32)
    ck.relu(slow(identity)).block_until_ready()

    result = ck.relu(slow(identity))

    assert not result.is_ready()
    assert jnp.array_equal(result, identity)


@pytest.mark.parametrize("x64", [False, True])
def test_widths_are_jax_defaults(x64, place, put):
    integers = BITS.astype(np.int32)
    with jax.enable_x64(x64):
        for function, x in [
            (ck.flatnonzero, MASK),
            (partial(ck.flatnonzero, size=60, return_count=True), MASK),
            (ck.count_nonzero, MASK),
            (ck.relu, integers),  # NumPy gives float64.
            (lambda x: ck.bitwise_and(x, np.uint32(7)), integers),  # And here int64.
        ]:
            assert_matches(function(put(x)), function(x), place)
        assert jax.jit(ck.count_nonzero)(put(MASK)).dtype == (np.int64 if x64 else np.int32)


def test_what_does_not_fit_32_bits_is_refused():
    huge = jax.ShapeDtypeStruct((2**16, 2**15), bool)

    assert jax.eval_shape(partial(ck.count_nonzero, axis=0), huge).shape == (2**15,)
    with pytest.raises(OverflowError, match="jax_enable_x64"):
        jax.eval_shape(ck.count_nonzero, huge)
    with pytest.raises(OverflowError, match="jax_enable_x64"):
        ck.flatnonzero(jnp.ones(3), size=4, fill_value=2**31)


def test_python_number_passed_through_jit_stays_weak(place, put):
    assert_matches(jax.jit(ck.bitwise_and)(put(BITS), 3), BITS & 3, place)
    gated = jax.jit(lambda x, gate: ck.swiglu(x, gate=gate))(put(X.astype(BFLOAT16)), 2.0)
    assert gated.dtype == BFLOAT16


BATCH = np.stack([X, Y, X - Y])
GATED = ck.fuse(lambda x, weight, gate: ck.rms_norm(x, weight) * gate)
VMAPPED = {
    "unequal ranks": (lambda a, b: ck.swiglu(a, gate=b), (None, 0), X, BATCH[:, 0]),
    "inner batch": (ck.gelu, (1,), BATCH.transpose(1, 0, 2).copy()),
    "norm axis 0": (partial(ck.layer_norm, axis=0), (0, None), BATCH, WEIGHT[:6]),
    "residual alone": (ck.add_rms_norm, (None, 0), X, BATCH[:, 0]),
    "weights": (ck.layer_norm, (0, 0), BATCH, BATCH[:, 0]),
    "ids": (CALLS["embedding"][0], (None, 0), X, np.stack([IDS, IDS[::-1], IDS // 2])),
    "tables": (CALLS["embedding"][0], (0, None), BATCH, IDS),
    "pad": (lambda x: ck.pad(x, {0: (1, 2), 1: 1}, constant_values=[[1], [2]]), (0,), BATCH),
    "fused": (GATED, (0, None, 0), BATCH, WEIGHT, BATCH[:, 0, 0]),
    "fused weights": (GATED, (None, 0, None), X, BATCH[:, 0], Y),
    "fused count": (ck.fuse(lambda x: ck.count_nonzero(x > 0, axis=0)), (0,), BATCH[:, :3]),
    "quantize": (partial(ck.quantize_rows, dtype=np.int8), (0,), BATCH),
    "count": (ck.count_nonzero, (0,), BATCH > 0),
    "nonzero": (CALLS["nonzero"][0], (0,), BATCH > 0),
}
ONE_BY_ONE = ("weights", "tables", "fused weights", "fused count", "nonzero")


@pytest.mark.parametrize("name", VMAPPED)
def test_vmap_equals_a_loop(name, put):
    function, axes, *arrays = VMAPPED[name]
    mapped = jax.vmap(function, axes)

    def slices(i):
        return [x if axis is None else x.take(i, axis) for x, axis in zip(arrays, axes)]

    expected = [np.stack(each) for each in zip(*[as_tuple(function(*slices(i))) for i in range(3)])]

    for run in (mapped, jax.jit(mapped)):
        for result, wanted in zip(as_tuple(run(*map(put, arrays))), expected, strict=True):
            np.testing.assert_allclose(result, wanted, rtol=1e-6, atol=1e-6)
    assert ("scan" in str(jax.make_jaxpr(mapped)(*arrays))) == (name in ONE_BY_ONE)


def test_nested_vmap(place, put):
    nested = jax.vmap(jax.vmap(lambda row: ck.layer_norm(row, WEIGHT, BIAS)))

    assert_matches(nested(put(BATCH)), ck.layer_norm(BATCH, WEIGHT, BIAS), place)


def test_vmap_does_not_lend_its_axis():
    with pytest.raises(np.exceptions.AxisError):
        jax.vmap(partial(ck.layer_norm, axis=-2))(jnp.asarray(X))


@pytest.mark.parametrize("name", WAITING_CALLS)
def test_jit_refuses_calls_that_wait(name):
    function, *arrays = WAITING_CALLS[name]

    with pytest.raises(TypeError, match=OPTION_TO_USE[name]):
        jax.jit(function)(*arrays)


def test_bad_id_raises_and_the_next_call_works(place, put):
    with pytest.raises(IndexError, match=r"id 6 at position \(1,\)"):
        ck.embedding_rms_norm(put(X), put(np.array([0, 6, 1, 1], np.int32)))
    with pytest.raises(IndexError, match="id 6"):
        ck.embedding_rms_norm(put(X[:, :0]), put(np.array([0, 6, 1, 1], np.int32)))

    assert_matches(ck.embedding_rms_norm(put(X), put(IDS)), ck.embedding_rms_norm(X, IDS), place)


def test_bad_id_is_found_from_a_new_thread(put):
    table, ids = put(X), put(IDS + 1)
    ck.embedding_rms_norm(table, put(IDS))

    with ThreadPoolExecutor(1) as pool, pytest.raises(IndexError, match="id 6"):
        pool.submit(ck.embedding_rms_norm, table, ids).result()


def test_bad_arguments_fail_warm_cold_and_traced(put):
    x = put(X)
    ck.rms_norm(x, eps=1.0)

    for wrap in (lambda f: f, jax.jit, jax.vmap):
        with pytest.raises(ValueError, match=r"eps is -1\.0"):
            wrap(partial(ck.rms_norm, eps=-1.0))(x)
        with pytest.raises(ValueError, match=r"weight has shape \(5,\)"):
            wrap(partial(ck.rms_norm, weight=put(WEIGHT[:5])))(x)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.vmap], ids=["eager", "jit", "vmap"])
def test_gradient_is_an_error(wrap):
    with pytest.raises(NotImplementedError, match="gelu has no gradient in JAX"):
        jax.grad(lambda x: wrap(ck.gelu)(x).sum())(jnp.asarray(X))


def test_gradient_passes_what_it_does_not_depend_on(put):
    def loss(x):
        return (x * ck.gelu(jax.lax.stop_gradient(x))).sum() + ck.count_nonzero(x)

    for gradient in (jax.grad(loss), jax.jit(jax.grad(loss))):
        assert_array_equal(gradient(put(X)), ck.gelu(X))


def test_out_is_never_a_jax_array_nor_written_while_tracing():
    with pytest.raises(TypeError, match="out is a JAX array"):
        ck.relu(X, out=jnp.zeros_like(X))
    with pytest.raises(TypeError, match="out cannot be written"):
        jax.jit(partial(ck.relu, out=np.zeros_like(X)))(X)


def test_first_array_sets_the_kind_on_the_host():
    cpu = jax.devices("cpu")[0]
    x = X.astype(BFLOAT16)
    expected, out = ck.rms_norm(x, WEIGHT), np.empty_like(x)

    assert_matches(ck.rms_norm(jax.device_put(x, cpu), WEIGHT), expected, cpu)
    assert type(ck.rms_norm(x, jax.device_put(WEIGHT, cpu))) is np.ndarray
    assert ck.rms_norm(jax.device_put(x, cpu), WEIGHT, out=out) is out
    assert_same_bits(out, expected)


@pytest.mark.gpu
def test_first_array_sets_the_kind_on_the_gpu(device):
    gpu, x = jax.devices("gpu")[0], X.astype(BFLOAT16)
    expected = ck.rms_norm(x, WEIGHT)

    assert_matches(ck.rms_norm(jnp.asarray(x), device.put(WEIGHT)), expected, gpu)
    assert_same_bits(device.get(ck.rms_norm(device.put(x), jnp.asarray(WEIGHT))), expected)


@pytest.mark.gpu
def test_host_and_gpu_do_not_mix():
    for weight in (WEIGHT, jax.device_put(WEIGHT, jax.devices("cpu")[0])):
        with pytest.raises(ValueError, match=r"x is on .* but weight is on"):
            ck.rms_norm(jax.device_put(X, jax.devices("gpu")[0]), weight)


SEVERAL_DEVICES = """
import jax, numpy as np, pytest, cukern as ck
from jax.sharding import Mesh, NamedSharding, PartitionSpec
jax.config.update("jax_num_cpu_devices", 2)
first, second = jax.devices("cpu")
x = np.linspace(-1, 1, 192, dtype=np.float32).reshape(6, 32)

assert ck.relu(jax.device_put(x, second)).devices() == {second}
assert ck.swiglu(jax.numpy.asarray(x), gate=jax.device_put(x, second)).devices() == {second}
with pytest.raises(ValueError, match="x is on .* but gate is on"):
    ck.swiglu(jax.device_put(x, first), gate=jax.device_put(x, second))

mesh, rows = Mesh(np.array([first, second]), ["rows"]), PartitionSpec("rows")
sharded = jax.device_put(x, NamedSharding(mesh, rows))
with pytest.raises(ValueError, match="x is spread over 2 devices"):
    ck.relu(sharded)
local = jax.shard_map(ck.relu, mesh=mesh, in_specs=rows, out_specs=rows)
for function in (jax.jit(ck.relu), local, jax.jit(local)):
    np.testing.assert_array_equal(function(sharded), np.maximum(x, 0))
total = jax.shard_map(
    lambda x: jax.lax.psum(ck.relu(x), "rows"), mesh=mesh, in_specs=rows, out_specs=PartitionSpec()
)
np.testing.assert_array_equal(jax.jit(total)(sharded), np.maximum(x, 0).reshape(2, 3, 32).sum(0))
"""


@pytest.mark.no_gpu
def test_several_devices(pytestconfig):
    subprocess.run([sys.executable, "-c", SEVERAL_DEVICES], check=True, cwd=pytestconfig.rootpath)

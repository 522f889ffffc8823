"""Dask arrays stay lazy, and give what the whole array would."""

from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import cukern as ck
from cukern._detours.families import BY_NAME
from cukern.padding import MODES
from tests.support.interop import BFLOAT16, BIAS, BITS, IDS, MASK, WEIGHT, X, Y, as_tuple

CHUNKS = ((2, 4), (16, 16))

# Each is a function of arrays, and its NumPy arguments.
CALLS = {
    "leaky_relu": (lambda x: ck.leaky_relu(x, 0.25), X),
    "geglu": (lambda x, gate: ck.geglu(x, gate=gate, approximate="tanh"), X, Y[0]),
    "bitwise": (lambda b: ck.bitwise_xor(np.uint16(300), b), BITS),
    "layer_norm": (ck.layer_norm, X, WEIGHT, BIAS),
    "norm_axis_0": (partial(ck.rms_norm, axis=0, dtype=np.float64), X, WEIGHT[:6]),
    "add_rms_norm": (ck.add_rms_norm, X.astype(BFLOAT16), Y, WEIGHT),
    "pad": (lambda x: ck.pad(x, ((3, 0), (2, 3)), "reflect"), X),
    "nonzero": (ck.nonzero, MASK),
    "argwhere": (partial(ck.argwhere, dtype=np.int32, return_count=True), MASK),
    "flatnonzero": (partial(ck.flatnonzero, dtype=np.uint32), MASK),
    "count_nonzero": (partial(ck.count_nonzero, axis=1), MASK),
}


def chunked(array, put=np.asarray):
    return da.from_array(put(array), CHUNKS if array.ndim == 2 else 16, asarray=False)


def never(*arguments, **options):
    raise AssertionError("something was computed")


def assert_computes(lazy, expected, get=np.asarray):
    computed = dask.compute(*as_tuple(lazy))
    for promise, result, wanted in zip(as_tuple(lazy), computed, as_tuple(expected), strict=True):
        result = get(result) if result.ndim else np.asarray(result.item(), result.dtype)
        assert promise.dtype == result.dtype == wanted.dtype
        assert result.shape == wanted.shape
        assert all(np.isnan(a) or a == b for a, b in zip(promise.shape, wanted.shape, strict=True))
        assert_allclose(result.astype(float), wanted.astype(float), rtol=1e-6)


@pytest.mark.parametrize("name", CALLS)
def test_result_is_lazy_and_equals_that_of_the_whole(name, device):
    function, *arrays = CALLS[name]

    with dask.config.set(scheduler=never):
        lazy = function(*[chunked(array, device.put) for array in arrays])

    assert all(type(da.utils.meta_from_array(x)) is device.xp.ndarray for x in as_tuple(lazy))
    assert_computes(lazy, function(*arrays), device.get)


@pytest.mark.no_gpu
def test_tasks_run_in_other_processes():
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )
    with cluster, Client(cluster) as client:
        for function, *arrays in CALLS.values():
            assert_computes(function(*map(chunked, arrays)), function(*arrays))
        assert_computes(chunked(X).map_blocks(ck.fuse(lambda x: x * 2)), X * 2)

        for worker in client.scheduler_info()["workers"]:
            result = client.compute(ck.gelu(chunked(X)), workers=[worker]).result()
            assert_array_equal(result, ck.gelu(X))


def test_every_function_that_should_is_known_to_the_workers():
    others = {"embedding_layer_norm", "embedding_rms_norm", "fuse", "quantize_rows", "show_config"}

    assert {getattr(ck, name).__name__ for name in set(ck.__all__) - others} <= set(BY_NAME)


def test_plain_arrays_mix_with_lazy_ones(device):
    expected = ck.layer_norm(X, WEIGHT, BIAS)
    x, weight, bias = map(device.put, (X, WEIGHT, BIAS))

    assert_computes(ck.layer_norm(chunked(X, device.put), weight, bias), expected, device.get)
    assert_computes(ck.layer_norm(x, chunked(WEIGHT, device.put), bias), expected, device.get)


def test_only_normalised_axes_are_rechunked():
    x = da.ones((4, 6, 8), chunks=(1, 2, 4))

    assert ck.gelu(x).chunks == x.chunks
    assert ck.layer_norm(x).chunks == (x.chunks[0], x.chunks[1], (8,))
    assert ck.add_rms_norm(x, x[0], axis=(0, 2)).sum.chunks == ((4,), x.chunks[1], (8,))


def test_graph_of_a_terabyte_is_built_without_computing():
    x = da.ones((2**19, 2**19), chunks=(2**16, 2**16), dtype=np.float32)

    with dask.config.set(scheduler=never):
        assert ck.pad(ck.rms_norm(ck.gelu(x)), 1, "wrap").shape == (2**19 + 2, 2**19 + 2)
        assert ck.count_nonzero(x, axis=0).shape == (2**19,)


def test_different_calls_have_different_tasks():
    x = chunked(X)
    calls = [partial(ck.threshold, threshold=9.0, value=value) for value in (0.0, -0.0, 1.0)]
    calls += [ck.gelu, partial(ck.gelu, approximate="tanh"), ck.relu]
    calls += [partial(ck.pad, pad_width=1, constant_values=value) for value in (0, 1)]

    assert len({call(x).name for call in calls}) == len(calls)
    assert ck.gelu(x).name == ck.gelu(x).name


@st.composite
def chunkings(draw, shape):
    """Uneven chunks, some of them empty."""
    cuts = [sorted(draw(st.lists(st.integers(0, n), max_size=3))) for n in shape]
    return tuple(tuple(np.diff([0, *cut, n]).tolist()) for cut, n in zip(cuts, shape))


@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=20)
@given(chunks=chunkings((5, 7)), widths=st.lists(st.integers(0, 9), min_size=4, max_size=4))
def test_pad_equals_numpy_across_chunk_borders(mode, chunks, widths):
    x, pairs = np.arange(35, dtype=np.float32).reshape(5, 7), np.reshape(widths, (2, 2))
    options = {"constant_values": ((-1, -2), (-3, -4))} if mode == "constant" else {}

    lazy = ck.pad(da.from_array(x, chunks), pairs, mode, **options)

    assert_computes(lazy, np.pad(x, pairs, mode, **options))


@settings(max_examples=15)
@given(chunks=chunkings((3, 4, 5)))
def test_searches_give_global_indices_in_c_order(chunks):
    mask = MASK.ravel()[:60].reshape(3, 4, 5)
    x = da.from_array(mask, chunks)

    assert_computes(ck.nonzero(x), np.nonzero(mask))
    assert_computes(ck.argwhere(x), np.argwhere(mask))


@pytest.mark.parametrize("mask", [np.zeros((0, 2), bool), np.zeros((2, 2), bool), np.array(True)])
def test_searches_of_nothing_and_of_no_axes(mask):
    x = da.from_array(mask, 1)

    assert_computes(ck.argwhere(x), np.argwhere(mask))
    assert_computes(ck.count_nonzero(x), np.sum(mask))


def test_empty_chunks_on_short_axes():
    x, mask = da.from_array(X[:1], ((0, 1, 0), (32,))), da.from_array(MASK[:2], ((2, 0), (32,)))

    assert_computes(ck.swiglu(x, gate=x), ck.swiglu(X[:1], gate=X[:1]))
    assert_computes(ck.argwhere(mask), np.argwhere(MASK[:2]))


def test_count_keeps_axes():
    lazy = ck.count_nonzero(chunked(MASK), axis=-1, keepdims=True)

    assert_computes(lazy, MASK.sum(-1, keepdims=True))


def test_unknown_chunk_sizes_matter_only_along_some_axes():
    keep = np.array([True, False, True, True, False, True])
    x = chunked(X)[da.from_array(keep, (CHUNKS[0],))]

    assert_computes(ck.layer_norm(ck.gelu(x)), ck.layer_norm(ck.gelu(X[keep])))
    assert_computes(ck.pad(x, {1: 2}, "edge"), np.pad(X[keep], ((0, 0), (2, 2)), "edge"))
    for function in (partial(ck.layer_norm, axis=0), partial(ck.pad, pad_width=1), ck.nonzero):
        with pytest.raises(ValueError, match="compute_chunk_sizes"):
            function(x)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: ck.relu(x, out=np.zeros_like(X)), TypeError, "out cannot be used"),
        (lambda x: ck.relu(X, out=x), TypeError, "out cannot be used"),
        (partial(ck.nonzero, size=3), TypeError, "size cannot be used"),
        (lambda x: ck.embedding_rms_norm(x, IDS), TypeError, "does not take Dask arrays"),
        (lambda x: ck.quantize_rows(x, np.int8), TypeError, "does not take Dask arrays"),
        (lambda x: ck.fuse(lambda x: x * 2)(x), TypeError, "does not take Dask arrays"),
        (lambda x: ck.relu(da.ma.masked_less(x, 0)), TypeError, "masked array"),
        (partial(ck.rms_norm, eps=-1), ValueError, "eps is -1"),
        (lambda x: ck.rms_norm(x, WEIGHT[:5]), ValueError, r"weight has shape \(5,\)"),
        (ck.invert, TypeError, "x has dtype float32"),
    ],
)
def test_errors_come_while_the_graph_is_built(function, error, message):
    with dask.config.set(scheduler=never), pytest.raises(error, match=message):
        function(chunked(X))


@pytest.mark.gpu
def test_host_and_gpu_chunks_do_not_mix(device):
    with pytest.raises(ValueError, match="weight is on the host but x is on a GPU"):
        ck.rms_norm(chunked(X, device.put), WEIGHT)

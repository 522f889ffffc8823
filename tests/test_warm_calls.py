"""Shortcuts: a call that was made before must give what it would have given the first time.

Without a GPU, CuPy arrays and tensors lie in host memory and their kernels run on the simulator.
"""

import contextlib
import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import cukern as ck
from cukern import _dispatch, activations
from tests.support.devices import guarded_bytes
from tests.support.interop import ALL_CALLS, as_tuple, assert_same_bits
from tests.support.libraries import from_tensor, to_tensor
from tests.support.tensors import jit_trace

cupy = pytest.importorskip("cupy")

X = np.linspace(-3, 3, 64, dtype=np.float32).reshape(8, 8)
WEIGHT = X[5].copy()


def host_memory(size):
    host = guarded_bytes(size)
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(host.ctypes.data, size, host, 0), 0)


def host_view(array):
    """A CuPy array that lies in host memory, as a NumPy one."""
    interface = {"version": 3, "data": (array.data.ptr, False), "typestr": f"|V{array.itemsize}"}
    interface |= {"shape": array.shape, "strides": array.strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)).view(array.dtype)


@pytest.fixture
def gpu_zero(device, runtime, monkeypatch):
    """Makes CuPy and PyTorch take the host for GPU 0, unless there is one."""
    if device.is_gpu:
        yield
        return
    guards, stream = torch._C._dynamo.guards, SimpleNamespace(ptr=0)
    for owner, name, stand_in in [
        (_dispatch, "device_at", lambda index: runtime),
        (pytest.importorskip("cukern._runtime.gpu"), "gpu_count", lambda: 1),
        (cupy.cuda, "Device", contextlib.nullcontext),
        (cupy.cuda, "get_current_stream", lambda index=0: stream),
        (cupy.ndarray, "get", host_view),
        (torch.cuda, "device", contextlib.nullcontext),
        (torch.Tensor, "is_cuda", True),
        (torch.Tensor, "get_device", lambda tensor: 0),
        (torch._C, "_cuda_getCurrentRawStream", lambda index: 0),
        (guards, "_empty_strided_cuda", guards._empty_strided_cpu),
    ]:
        monkeypatch.setattr(owner, name, stand_in, raising=False)
    with cupy.cuda.using_allocator(host_memory):
        yield


@pytest.fixture
def tensors(device, gpu_zero):
    return SimpleNamespace(
        put=lambda array: to_tensor(array.copy()).to("cuda" if device.is_gpu else "cpu"),
        get=from_tensor,
    )


@pytest.fixture
def arrays(device, gpu_zero):
    def put(array):
        placed = cupy.ndarray(array.shape, array.dtype)
        host_view(placed)[...] = array
        return placed

    if device.is_gpu:
        return SimpleNamespace(put=lambda array: device.put(array.copy()), get=device.get)
    return SimpleNamespace(put=put, get=host_view)


@pytest.fixture(params=["tensors", "arrays"])
def library(request):
    return request.getfixturevalue(request.param)


def look_ups():
    """The calls so far that no shortcut took."""
    info = _dispatch._bind.cache_info()
    return info.hits + info.misses


def warm(function, *arguments):
    """The results of a call that a shortcut takes."""
    function(*arguments), function(*arguments)
    before = look_ups()
    results = function(*arguments)
    assert look_ups() == before
    return results


def outcome(library, function):
    try:
        results = as_tuple(function())
    except (TypeError, ValueError, OverflowError, IndexError, RuntimeError) as error:
        return type(error), str(error)
    arrays = [library.get(result) for result in results]
    return [(array.dtype, array.shape, array.tobytes()) for array in arrays]


@pytest.mark.parametrize("name", ALL_CALLS)
def test_a_warm_call_gives_what_numpy_arrays_give(name, library):
    function, *inputs = ALL_CALLS[name]
    warm(function, *[library.put(np.zeros_like(array)) for array in inputs])
    before = look_ups()

    results = function(*map(library.put, inputs))

    assert look_ups() == before
    for result, wanted in zip(as_tuple(results), as_tuple(function(*inputs)), strict=True):
        assert_same_bits(library.get(result), wanted)


def rms_norm(put, x=None, weight=None, **options):
    return ck.rms_norm(
        put(X) if x is None else x, put(WEIGHT) if weight is None else weight, **options
    )


def shifted(put, array):
    return put(np.append(array[0, 0], array))[1:].reshape(array.shape)


def into_itself(put, view):
    x = put(X)
    return ck.relu(x, out=view(x))


INTS, IDS = np.arange(8, dtype=np.uint8), np.arange(8)

# A call, and then those that differ from it in one way.
NEIGHBOURS = {
    "norm": [
        rms_norm,
        lambda put: rms_norm(put, put(X).T),
        lambda put: rms_norm(put, shifted(put, X)),
        lambda put: rms_norm(put, put(X.view(np.int32))),
        lambda put: rms_norm(put, weight=put(WEIGHT[:7])),
        lambda put: rms_norm(put, weight=put(X[5:7]).reshape(-1)[::2]),
        lambda put: rms_norm(put, weight=put(WEIGHT.view(np.int32))),
        lambda put: rms_norm(put, weight=WEIGHT),
        lambda put: rms_norm(put, weight=2.0),
        lambda put: rms_norm(put, bias=put(WEIGHT)),
        lambda put: rms_norm(put, out=put(X[:4])),
        *(
            lambda put, v=v: rms_norm(put, eps=v)
            for v in (0.5, -1.0, np.nan, None, "1", np.float64(-1))
        ),
        *(lambda put, v=v: rms_norm(put, axis=v) for v in (0, 2, -1.0, None)),
        lambda put: rms_norm(put, dtype=int),
    ],
    "scalar": [lambda put, v=v: ck.bitwise_and(put(INTS), v) for v in (1, 5, 256, -1, 1.0, True)],
    "scalar first": [lambda put, v=v: ck.bitwise_and(v, put(INTS)) for v in (1, 5, 256, 1.0)],
    "NumPy scalar": [
        lambda put, v=v: ck.softshrink(put(X), v)
        for v in (np.float32(1), np.float32(2), np.float32(-1))
    ],
    "option": [
        lambda put, v=v: ck.gelu(put(X), v)
        for v in ("none", "tanh", "erf", ["none"], np.array(["none"]))
    ],
    "pad": [
        lambda put, v=v: ck.pad(put(X), v)
        for v in ((1, 1), (1, 2), (1.0, 1), (True, True), (1, -1))
    ],
    "id": [lambda put, v=v: ck.embedding_rms_norm(put(X), put(v)) for v in (IDS, IDS + 1, IDS[:3])],
    "out": [
        lambda put: ck.relu(put(X), out=put(X)),
        lambda put: ck.relu(put(X)),
        lambda put: into_itself(put, lambda x: x),
        lambda put: into_itself(put, lambda x: x.T),
        lambda put: ck.relu(put(X), out=put(X.view(np.int32))),
        lambda put: ck.relu(put(X), out=(put(X), put(X))),
        lambda put: ck.relu(put(X), out=1.0),
    ],
}


@pytest.mark.parametrize("name", NEIGHBOURS)
def test_a_call_that_differs_from_a_warm_one_ends_as_a_cold_one_does(name, library):
    usual, *others = NEIGHBOURS[name]

    for other in others:
        _dispatch.forget_plans()
        cold = outcome(library, lambda: other(library.put))  # noqa: B023
        _dispatch.forget_plans()
        warm(usual, library.put)

        assert outcome(library, lambda: other(library.put)) == cold  # noqa: B023


def test_a_warm_call_copies_an_input_that_out_overlaps(library):
    x = library.put(np.arange(12, dtype=np.uint8))
    warm(lambda: ck.invert(x[:4], out=x[6:10]))

    ck.invert(x[:4], out=x[1:5])

    assert library.get(x)[:5].tolist() == [0, 255, 254, 253, 252]


def test_a_warm_call_drops_no_gradient(tensors):
    x = tensors.put(X)
    leaf = x.clone().requires_grad_()
    warm(ck.relu, x)
    with torch.no_grad():
        warm(ck.relu, leaf)

    assert ck.relu(leaf).requires_grad
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        ck.relu(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_warm_call_reads_a_lazily_negated_tensor_rightly(tensors, mode):
    with mode():
        x = tensors.put(X)
        warm(ck.relu, x)

        assert_same_bits(tensors.get(ck.relu(torch._neg_view(x))), np.maximum(-X, 0))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_warm_call_refuses_to_be_traced_or_transformed(tensors):
    x = tensors.put(X)
    warm(ck.relu, x)

    with pytest.raises(RuntimeError, match=r"use torch\.compile"):
        jit_trace(lambda x: ck.relu(x), x)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.vmap(ck.relu)(torch.stack([x, x]))


def test_a_result_is_as_cupys_constructor_makes_it(arrays):
    x = arrays.put(X)

    for view, order in [(x, "C"), (x.T, "F")]:
        made, model = ck.relu(view), cupy.ndarray(X.shape, X.dtype, order=order)

        assert type(made) is type(model)
        for name in ("shape", "strides", "size", "dtype", "base", "_c_contiguous", "_f_contiguous"):
            assert getattr(made, name) == getattr(model, name)
        assert made._c_contiguous == made.flags.c_contiguous


def test_calls_of_one_shape_that_take_turns_all_stay_warm(library):
    x = library.put(X)

    warm(lambda: [ck.pad(x, ((0, 0), (width, 1))) for width in (1, 2, 3)])


def test_a_shortcut_keeps_no_array(library):
    x, out = library.put(X), library.put(X)
    warm(lambda x, out: (ck.relu(x), ck.relu(x, out=out)), x, out)
    references = [weakref.ref(x), weakref.ref(out)]

    del x, out
    gc.collect()

    assert [reference() for reference in references] == [None, None]


def test_shortcuts_are_bounded(library, monkeypatch):
    monkeypatch.setattr(_dispatch, "_MOST_SHAPES", 5)
    x = library.put(np.zeros(400, np.float32))

    for length in range(2, 20):
        for step in range(2, 9):
            warm(ck.relu, x[: length * step : step])

    shortcuts = activations._RELU.shortcuts
    assert 0 < len(shortcuts) <= 5
    assert max(map(len, shortcuts.values())) == _dispatch._MOST_ALIKE

"""PyTorch's tensors and other libraries' arrays, streams and graphs."""

import gc
import time
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import cukern as ck
from cukern._arrays.torch import TORCH
from tests.support import libraries
from tests.support.interop import (
    ALL_CALLS,
    BFLOAT16,
    BITS,
    CALLS,
    OPTION_TO_USE,
    WAITING_CALLS,
    WEIGHT,
    X,
    Y,
    as_tuple,
    assert_same_bits,
)
from tests.support.libraries import from_tensor, to_tensor

gpu = pytest.mark.gpu


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=gpu)])
def tensor(request):
    """Makes a tensor of a NumPy array."""
    return lambda array: to_tensor(array).to(request.param)


@pytest.fixture(params=[pytest.param(name, marks=gpu) for name in ("CuPy", "Torch")])
def library(request):
    return getattr(libraries, request.param)()


def assert_all_same(get, actual, expected):
    for result, wanted in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert_same_bits(get(result), wanted)


# ---- Host arrays and tensors


@gpu
@pytest.mark.parametrize("name", ALL_CALLS)
def test_numpy_arrays_go_to_the_gpu_and_back(name, device):
    function, *arrays = ALL_CALLS[name]

    results = function(*arrays)

    assert all(type(result) is np.ndarray for result in as_tuple(results))
    assert_all_same(device.get, function(*map(device.put, arrays)), results)


@pytest.mark.parametrize("name", ALL_CALLS)
def test_tensors_give_tensors_in_the_same_place(name, tensor):
    function, *arrays = ALL_CALLS[name]
    tensors = [tensor(array) for array in arrays]

    results = function(*tensors)

    assert {result.device for result in as_tuple(results)} == {tensors[0].device}
    assert_all_same(from_tensor, results, function(*arrays))


@pytest.mark.parametrize(
    ("view", "strides"),
    [
        (lambda x: x.T, (1, 32)),
        (lambda x: x[1:, 1::2], (16, 1)),
        (lambda x: x[:1].expand(4, 32), (32, 1)),
        (lambda x: x.view(2, 3, 4, 8).permute(0, 3, 1, 2), (96, 1, 32, 8)),
        (lambda x: x[2, 3], ()),
        (lambda x: x[:0], (32, 1)),
    ],
    ids=["transposed", "sliced", "expanded", "channels last", "0-d", "empty"],
)
def test_result_of_a_view_is_dense_in_the_same_order(view, strides, tensor):
    x = view(tensor(X))

    result = ck.relu(x)

    assert torch.equal(result, torch.relu(x))
    assert result.stride() == strides


def test_parameter_without_gradient_gives_a_plain_tensor(tensor):
    with torch.no_grad():
        result = ck.gelu(torch.nn.Parameter(tensor(X)))

    assert not result.requires_grad
    assert_same_bits(from_tensor(result), ck.gelu(X))


def test_lazily_conjugated_and_negated_tensors_are_read_rightly(tensor):
    values = (X + 1j * Y).astype(np.complex64)
    conjugated = tensor(values).conj()
    negated = conjugated.imag
    assert conjugated.is_conj() and negated.is_neg()

    assert_array_equal(from_tensor(ck.pad(conjugated, 1)), np.pad(values.conj(), 1))
    assert_array_equal(from_tensor(ck.relu(negated)), np.maximum(-Y, 0))
    with pytest.raises(ValueError, match="out is a lazily conjugated or negated view"):
        ck.relu(tensor(X), out=negated)


def test_autograd_notices_a_write_to_out(tensor):
    saved = tensor(Y)
    loss = (tensor(X).requires_grad_() * saved).sum()

    assert ck.gelu(tensor(X), out=saved) is saved

    assert_same_bits(from_tensor(saved), ck.gelu(X))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_in_inference_mode(tensor):
    with torch.inference_mode():
        x = tensor(X)
        ck.gelu(x, out=x)

    assert_same_bits(from_tensor(x), ck.gelu(X))


def test_first_host_array_sets_the_kind():
    assert type(ck.rms_norm(to_tensor(X), WEIGHT)) is torch.Tensor
    assert type(ck.rms_norm(X, to_tensor(WEIGHT))) is np.ndarray
    assert type(ck.bitwise_and(3, to_tensor(BITS))) is torch.Tensor
    assert type(ck.rms_norm(X.tolist(), to_tensor(WEIGHT))) is np.ndarray


def test_tensor_that_kernels_cannot_read_is_refused(tensor):
    x = tensor(X)

    with pytest.raises(TypeError, match="the dtype of x is float8_e4m3fn; expected"):
        ck.relu(x.to(torch.float8_e4m3fn))
    with pytest.raises(TypeError, match="sparse or nested; expected a dense one"):
        ck.relu(x.to_sparse())


def test_tensor_without_memory_is_refused():
    with pytest.raises(TypeError, match="x is on the meta device"):
        ck.relu(torch.empty(3, device="meta"))


@pytest.mark.parametrize("host", [np.asarray, to_tensor, np.ndarray.tolist])
def test_host_and_gpu_do_not_mix(host, library):
    with pytest.raises(ValueError, match="x is on GPU 0 but weight is on the host"):
        ck.rms_norm(library.put(X), host(WEIGHT))
    with pytest.raises(ValueError, match="x is on the host but weight is on GPU 0"):
        ck.rms_norm(host(X), library.put(WEIGHT))


@gpu
def test_undocumented_names_of_pytorch_mean_what_they_did():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        assert TORCH.stream_getter(0)() == stream.cuda_stream
    x = torch.zeros(5, 3, dtype=torch.bfloat16, device="cuda").T
    before = torch.cuda.memory_allocated()

    made = ck.relu(x)

    assert (made.shape, made.stride(), made.dtype) == ((3, 5), (1, 3), torch.bfloat16)
    assert made.device == torch.device("cuda", torch.cuda.current_device())
    assert torch.cuda.memory_allocated() > before


# ---- Streams


@pytest.mark.parametrize("name", ALL_CALLS)
def test_call_follows_its_input_on_a_side_stream(name, library):
    function, first, *rest = ALL_CALLS[name]
    source, late, *others = map(library.put, (first, np.zeros_like(first), *rest))

    with library.side_stream():
        function(late, *others)  # Compiling or allocating could outlast the delay.
        library.keep_busy()
        library.assign(late, source)
        results = function(late, *others)
        waited = not library.is_busy()

    assert_all_same(library.get, results, function(first, *rest))
    assert name in WAITING_CALLS or not waited


def test_two_libraries_join_their_streams(library):
    other = libraries.Torch() if isinstance(library, libraries.CuPy) else libraries.CuPy()
    x = library.put(X)
    source, zeros, weight = map(other.put, (WEIGHT, 0 * WEIGHT, 0 * WEIGHT))

    with library.side_stream(), other.side_stream():
        ck.rms_norm(x, weight)
        other.keep_busy()
        other.assign(weight, source)
        library.keep_busy()
        after_write = ck.rms_norm(x, weight)
        library.keep_busy()
        before_write = ck.rms_norm(x, weight)
        other.assign(weight, zeros)

    for result in (after_write, before_write):
        assert_same_bits(library.get(result), ck.rms_norm(X, WEIGHT))


# ---- Graphs


@pytest.mark.parametrize("name", CALLS)
def test_replay_reads_new_inputs(name, library):
    function, first, *rest = CALLS[name]
    source, late, *others = map(library.put, (first, np.zeros_like(first), *rest))
    function(late, *others)

    with library.side_stream():
        results, replay = library.capture(lambda: function(late, *others))
        replay()
        library.assign(late, source)
        replay()

    assert_all_same(library.get, results, function(first, *rest))


def test_first_call_compiles_under_capture(library, runtime, device, monkeypatch):
    monkeypatch.setattr(runtime, "_functions", {})
    device.xp.clear_memo()
    x = library.put(BITS)

    with library.side_stream():
        result, replay = library.capture(lambda: ck.right_shift(ck.invert(x, out=x), 3))
        replay()

    assert_array_equal(library.get(result), ~BITS >> 3)


WITH_TEMPORARIES = {
    "nonzero": (partial(ck.flatnonzero, size=100), lambda x: np.flatnonzero(x)[:100]),
    "count_nonzero": (ck.count_nonzero, np.count_nonzero),
    "overlap": (lambda x: ck.bitwise_or(x, x.T, out=x), lambda x: x | x.T),
}


@pytest.mark.parametrize("name", WITH_TEMPORARIES)
def test_replay_and_later_allocations_leave_each_other_alone(name, library, rng):
    function, reference = WITH_TEMPORARIES[name]
    values = (rng.random((1024, 1024)) < 0.3).astype(np.uint8)
    x = library.put(values)
    function(library.put(values))
    sizes = [size for size in (256, 4096, 2**17, 2**20) for _ in range(8)]
    patterns = [library.put(np.full(size, 0x5A, np.uint8)) for size in sizes]

    with library.side_stream():
        result, replay = library.capture(lambda: function(x))
        later = [ck.bitwise_or(pattern, 0) for pattern in patterns]
        replay()
        replay()

    assert_array_equal(library.get(result), reference(values))
    assert all((library.get(array) == 0x5A).all() for array in later)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("name", WAITING_CALLS)
def test_capture_refuses_calls_that_wait(name, library):
    function, *arrays = WAITING_CALLS[name]
    inputs = [library.put(array) for array in arrays]

    with library.side_stream():
        with pytest.raises(RuntimeError, match=f"cannot capture; pass {OPTION_TO_USE[name]}"):
            library.capture(lambda: function(*inputs))
        results = function(*inputs)

    assert_all_same(library.get, results, function(*arrays))


# ---- Other libraries


class DLPack:
    """An array that offers nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldDLPack(DLPack):
    """From before version 1.0."""

    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__(stream=stream)


class Interface:
    """An array that offers nothing but the CUDA array interface."""

    def __init__(self, array, **changes):
        self.owner = array
        self.__cuda_array_interface__ = {
            "shape": array.shape,
            "strides": array.strides,
            "typestr": array.dtype.str,
            "data": (getattr(array.data, "ptr", 0), False),
            "version": 3,
            **changes,
        }


@pytest.mark.parametrize("exporter", [DLPack, OldDLPack])
@pytest.mark.parametrize("name", ALL_CALLS)
def test_dlpack_gives_numpy_or_cupy(name, exporter, tensor, device):
    function, *arrays = ALL_CALLS[name]
    tensors = [tensor(array) for array in arrays]

    results = function(*map(exporter, tensors))

    assert_all_same(
        device.get if tensors[0].is_cuda else np.ndarray.view, results, function(*arrays)
    )


def test_dlpack_out_is_written_in_place(tensor):
    x, memory = tensor(X), tensor(np.zeros((32, 6), np.float32))
    out = DLPack(memory.T)

    assert ck.relu(DLPack(x), out=out) is out

    assert torch.equal(memory.T, torch.relu(x))


def test_dlpack_out_must_be_the_writable_array_itself():
    read_only, copied = np.zeros_like(X), DLPack(np.zeros_like(X))
    read_only.flags.writeable = False
    export = copied.__dlpack__
    copied.__dlpack__ = lambda **options: export(**options | {"copy": True})

    for out in (DLPack(read_only), copied):
        with pytest.raises(ValueError, match="out is read-only"):
            ck.relu(X, out=out)
    assert not ck.relu(DLPack(read_only)).any()


def test_dlpack_of_another_accelerator_is_refused():
    rocm = DLPack(X)
    rocm.__dlpack_device__ = lambda: (10, 0)

    with pytest.raises(TypeError, match="x is on DLPack device type 10"):
        ck.relu(rocm)


def test_array_like_goes_the_host_way():
    class Column:
        def __array__(self, dtype=None, copy=None):
            return X

    assert_same_bits(ck.gelu(Column()), ck.gelu(X))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"mask": object()}, TypeError, "x has a mask"),
        ({"stream": 0}, ValueError, "x names stream 0"),
        ({"typestr": ">f4"}, TypeError, "little-endian"),
    ],
)
def test_unusable_interface_is_refused(change, error, message):
    with pytest.raises(error, match=message):
        ck.relu(Interface(X, **change))


@gpu
@pytest.mark.parametrize("name", ALL_CALLS)
def test_interface_gives_cupy(name, device):
    function, *arrays = ALL_CALLS[name]

    results = function(*[Interface(device.put(array)) for array in arrays])

    assert_all_same(device.get, results, function(*arrays))


@gpu
def test_interface_layouts(device):
    for x in (X[::-1, 1::2], X.astype(BFLOAT16).T, X[:0]):
        assert_same_bits(device.get(ck.relu(Interface(device.put(x)))), ck.relu(x))
    assert_same_bits(device.get(ck.gelu(Interface(device.put(X), strides=None))), ck.gelu(X))


@gpu
def test_interface_out_is_written_unless_read_only(device):
    x, memory = device.put(X), device.put(Y)

    with pytest.raises(ValueError, match="out is read-only"):
        ck.gelu(x, out=Interface(memory, data=(memory.data.ptr, True)))
    assert_same_bits(device.get(memory), Y)
    out = Interface(memory)
    assert ck.gelu(x, out=out) is out
    assert_same_bits(device.get(memory), ck.gelu(X))


@gpu
def test_foreign_gpu_array_does_not_mix_with_the_host(device):
    for exporter in (Interface, DLPack):
        with pytest.raises(ValueError, match="x is on GPU 0 but weight is on the host"):
            ck.rms_norm(exporter(device.put(X)), DLPack(WEIGHT))


@gpu
def test_dlpack_input_is_awaited():
    producer, cupy = libraries.Torch(), libraries.CuPy()
    source, late = producer.put(X), producer.put(0 * X)

    with cupy.side_stream(), producer.side_stream():
        ck.gelu(DLPack(late))
        producer.keep_busy()
        producer.assign(late, source)
        result = ck.gelu(DLPack(late))

    assert_same_bits(cupy.get(result), ck.gelu(X))


@gpu
def test_interface_stream_is_joined_both_ways_without_waiting():
    cupy = libraries.CuPy()
    source, late, out, copy = map(cupy.put, (X, 0 * X, 0 * X, 0 * X))
    consumer = cupy.xp.cuda.Stream(non_blocking=True)
    ck.gelu(Interface(late), out=Interface(out))

    with cupy.side_stream() as stream:
        cupy.keep_busy()
        cupy.assign(late, source)
        with consumer:
            cupy.keep_busy()
            ck.gelu(Interface(late, stream=stream), out=Interface(out, stream=stream))
        assert cupy.is_busy()
        cupy.assign(copy, out)

    assert_same_bits(cupy.get(copy), ck.gelu(X))


@gpu
def test_foreign_array_is_kept_just_until_the_kernel_has_run():
    cupy = libraries.CuPy()
    x = Interface(cupy.put(X))
    ck.gelu(x)
    alive = weakref.ref(x)

    with cupy.side_stream():
        gc.collect()
        cupy.keep_busy()
        ck.gelu(x)
        del x
        assert alive() is not None or not cupy.is_busy()

    deadline = time.monotonic() + 10
    while alive() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert alive() is None

"""The GPU runtime, without a GPU: real CuPy arrays on two stand-in devices."""

import contextlib
import ctypes
import re
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import cukern as ck
from cukern import _dispatch
from cukern._plan import Kernel, Launch
from cukern._runtime import install

cupy = pytest.importorskip("cupy")
driver = pytest.importorskip("cuda.bindings.driver")
gpu = pytest.importorskip("cukern._runtime.gpu")
compiler = pytest.importorskip("cukern._runtime.compiler")

OK = driver.CUresult.CUDA_SUCCESS
Attribute = driver.CUlaunchAttributeID
H100, T4 = 0, 1
PROPERTIES = {
    "COMPUTE_CAPABILITY_MAJOR": (9, 7),
    "MULTIPROCESSOR_COUNT": (132, 40),
    "L2_CACHE_SIZE": (50 << 20, 4 << 20),
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": (227 << 10, 64 << 10),
}


def stream_of(device):
    return 0x7F00_0000_0100 + device


def function_of(device):
    return 0x7F00_0000_0200 + device


def attributes_of(config):
    """The bindings list only attributes that they stored, so this follows the pointer itself."""
    start = ctypes.c_void_p.from_address(config.hStream.getPtr() + 8).value
    model = driver.CUlaunchAttribute()
    size = model.value.getPtr() - model.getPtr() + len(model.value.pad)
    return [driver.CUlaunchAttribute(_ptr=start + i * size) for i in range(config.numAttrs)]


class Machine(threading.local):
    """As in CUDA, each thread has its own context: at first none, which means device 0."""

    context = None
    status = OK
    capturing = False

    def __init__(self, launches):
        self.launches = launches

    @property
    def current(self):
        return self.context or 0

    @contextlib.contextmanager
    def using(self, device):
        before, self.context = self.current, device
        try:
            yield
        finally:
            self.context = before

    def set_context(self, context):
        self.context = context
        return (OK,)

    def stream(self, device=None):
        handle = stream_of(self.current if device is None else device)
        return SimpleNamespace(ptr=handle, is_capturing=lambda: self.capturing)

    def allocate(self, size):
        host = np.empty(size, np.uint8)
        memory = cupy.cuda.UnownedMemory(host.ctypes.data, size, host, self.current)
        return cupy.cuda.MemoryPointer(memory, 0)

    def array(self, device, *shape):
        with self.using(device):
            return cupy.ndarray(shape, np.float32)

    def launch(self, address, function, parameters, extra):
        """Reads cuLaunchKernelEx's arguments through the bindings' own structs."""
        config = driver.CUlaunchConfig(_ptr=address)
        attributes = {}
        for attribute in attributes_of(config):
            cluster = attribute.value.clusterDim
            attributes[attribute.id] = (
                (cluster.x, cluster.y, cluster.z)
                if attribute.id == Attribute.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
                else attribute.value.programmaticStreamSerializationAllowed
            )
        launch = SimpleNamespace(
            grid=(config.gridDimX, config.gridDimY, config.gridDimZ),
            block=(config.blockDimX, config.blockDimY, config.blockDimZ),
            shared_bytes=config.sharedMemBytes,
            attributes=attributes,
            parameters=ctypes.string_at(parameters[0], 32),
            place=(self.context, function, int(config.hStream)),
        )
        self.launches.append(launch)
        return self.status


def place_of(device):
    return device, function_of(device), stream_of(device)


@pytest.fixture
def machine(device, monkeypatch):
    if device.is_gpu:
        pytest.skip("is for machines without a GPU")
    machine = Machine([])
    pointer = ctypes.c_void_p
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, pointer, pointer, ctypes.POINTER(pointer), pointer)
    launch = prototype(machine.launch)
    stand_ins = {
        "cuInit": lambda flags: (OK,),
        "cuDeviceGetCount": lambda: (OK, 2),
        "cuDeviceGet": lambda index: (OK, index),
        "cuDeviceGetAttribute": lambda which, index: (
            OK,
            PROPERTIES[which.name.removeprefix("CU_DEVICE_ATTRIBUTE_")][index],
        ),
        "cuDevicePrimaryCtxRetain": lambda index: (OK, index),
        "cuCtxSetCurrent": machine.set_context,
        "cuGetProcAddress": lambda *_: (OK, ctypes.cast(launch, pointer).value, 0),
        "cuFuncGetAttribute": lambda which, function: (OK, 0),
        "cuFuncSetAttribute": lambda function, which, value: (OK,),
        "cuGetErrorString": lambda status: (OK, b"the driver's words"),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(driver, name, stand_in)
    monkeypatch.setattr(install, "obstacle", lambda: None)
    monkeypatch.setattr(compiler, "compile_kernel", lambda kernel: function_of(machine.current))
    monkeypatch.setattr(compiler, "handle", int)
    monkeypatch.setattr(cupy.cuda, "Device", machine.using)
    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: machine.current)
    monkeypatch.setattr(cupy.cuda, "get_current_stream", machine.stream)
    allocator = cupy.cuda.get_allocator()
    cupy.cuda.set_allocator(machine.allocate)
    yield machine
    cupy.cuda.set_allocator(allocator)
    _dispatch.forget_plans()
    for cached in (gpu.gpu, gpu.gpu_count, gpu._launch_kernel):
        cached.cache_clear()


def test_a_launch_is_laid_out_as_the_bindings_lay_it_out(machine):
    layout = bytes(range(16))
    launch = Launch(Kernel("kernel", "", "Qd"), layout, 48, 256, 16, 5000)

    gpu.gpu(H100).launcher(launch)(stream_of(H100), [2**40 + 1, 0.5])

    assert vars(machine.launches[0]) == {
        "grid": (48, 1, 1),
        "block": (256, 1, 1),
        "shared_bytes": 5000,
        "attributes": {
            Attribute.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION: 1,
            Attribute.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION: (16, 1, 1),
        },
        "parameters": layout + struct.pack("=Qd", 2**40 + 1, 0.5),
        "place": place_of(H100),
    }


@pytest.mark.parametrize("current", [H100, T4])
def test_work_runs_on_the_arrays_device_and_leaves_the_current_one(machine, current):
    order = [T4, H100, H100, T4] * 2  # The later calls are warm.

    with machine.using(current):
        for device in order:
            result = ck.relu(machine.array(device, 100))
            assert (result.data.device_id, machine.current) == (device, current)

    assert [launch.place for launch in machine.launches] == [*map(place_of, order)]


def test_a_warm_call_notices_that_the_current_device_has_changed(machine):
    x = machine.array(H100, 100)
    for _ in range(3):
        ck.relu(x)

    with machine.using(T4):
        result = ck.relu(x)

    assert (result.data.device_id, machine.launches[-1].place) == (H100, place_of(H100))


@pytest.mark.parametrize("capturing", [False, True])
@pytest.mark.parametrize("call", [ck.count_nonzero, lambda x: ck.relu(x, out=x.T)])
def test_only_a_captured_call_takes_its_temporaries_from_the_driver(
    machine, monkeypatch, call, capturing
):
    taken = []

    def malloc_async(size):
        taken.append(machine.allocate(size))
        return taken[-1]

    monkeypatch.setattr(cupy.cuda, "malloc_async", malloc_async)
    x = machine.array(H100, 2048, 2048)
    machine.capturing = capturing

    result = call(x)

    assert len(taken) == capturing
    assert result.data.ptr not in [memory.ptr for memory in taken]


@pytest.mark.parametrize("index", [H100, T4])
def test_a_new_thread_gets_the_devices_context(machine, index):
    x = machine.array(index, 100)
    for _ in range(3):
        ck.relu(x)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(ck.relu, x).result()

    assert machine.launches[3].place == place_of(index)


@pytest.mark.parametrize("index", [H100, T4])
def test_the_kernels_of_a_plan_compile_at_once_for_their_device(machine, monkeypatch, index):
    together, compiled = threading.Barrier(2, timeout=10), []

    def compile_kernel(kernel):
        together.wait()
        compiled.append(kernel)
        return function_of(machine.current)

    monkeypatch.setattr(compiler, "compile_kernel", compile_kernel)

    ck.flatnonzero(machine.array(index, 100), size=5)

    assert len(compiled) == 2
    assert [launch.place for launch in machine.launches] == [place_of(index)] * 2


def test_a_failure_among_several_compilations_reaches_the_caller(machine, monkeypatch):
    def fail(kernel):
        raise RuntimeError("the compiler's log")

    monkeypatch.setattr(compiler, "compile_kernel", fail)

    with pytest.raises(RuntimeError, match="the compiler's log"):
        ck.flatnonzero(machine.array(H100, 100), size=5)


def test_each_device_gets_a_plan_that_it_can_run(machine):
    ck.rms_norm(machine.array(H100, 2, 65536))
    (clustered,) = machine.launches
    machine.launches.clear()

    ck.rms_norm(machine.array(T4, 2, 65536))

    assert Attribute.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION in clustered.attributes
    assert machine.launches
    assert not any(launch.attributes for launch in machine.launches)


def test_arrays_on_two_devices_are_refused(machine):
    with pytest.raises(ValueError, match="x is on GPU 0 but weight is on GPU 1"):
        ck.rms_norm(machine.array(H100, 2, 8), machine.array(T4, 8))

    assert not machine.launches


def test_a_failed_launch_raises_and_leaves_the_current_device(machine):
    machine.status = driver.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES

    with pytest.raises(RuntimeError, match="LAUNCH_OUT_OF_RESOURCES: the driver's words"):
        ck.relu(machine.array(T4, 100))

    assert machine.current == H100


def test_the_bindings_have_every_function_that_the_runtime_names():
    names = set(re.findall(r"\bdriver\.(\w+)", Path(gpu.__file__).read_text()))

    assert "cuStreamIsCapturing" in names
    assert names <= set(dir(driver))


def test_cupy_has_the_undocumented_names_that_the_compiler_uses():
    assert compiler.nvrtc_version()[0] == cupy.cuda.driver.get_build_version() // 1000
    assert hasattr(cupy.RawKernel, "kernel")
    assert hasattr(cupy.cuda.function.Function, "ptr")


@pytest.mark.gpu
def test_the_handle_of_a_compiled_kernel_is_its_cufunction():
    text = 'extern "C" __global__ void __launch_bounds__(96) cukern_empty() {}\n'
    compiled = compiler.compile_kernel(Kernel("cukern_empty", text, ""))
    most_threads = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK

    assert driver.cuFuncGetAttribute(most_threads, compiler.handle(compiled)) == (OK, 96)


@pytest.mark.gpu
def test_a_compile_error_carries_the_log():
    with pytest.raises(cupy.cuda.compiler.CompileException, match=r"generated\.cu\(2\)"):
        compiler.compile_kernel(Kernel("cukern_broken", "\nnot C++\n", ""))

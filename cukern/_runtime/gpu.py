"""Launches kernels on a GPU, straight through the driver.

CuPy's own launcher converts each argument anew, and can ask for neither a dependent launch nor a
cluster. Here a launch is one `struct.pack_into` and one foreign call.
"""

import ctypes
import struct
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from cuda.bindings import driver

from cukern._plan import Kernel, Launch, Target
from cukern._runtime import Inlinable, Launcher, compiler
from cukern._script import Script

_Attribute = driver.CUdevice_attribute
_Function = driver.CUfunction_attribute
_LaunchAttribute = driver.CUlaunchAttributeID
_NOT_READY = driver.CUresult.CUDA_ERROR_NOT_READY

# A CUlaunchConfig is the grid, block and shared bytes; the stream; the attributes and their number.
_GEOMETRY = struct.Struct("=7I4x")
_ATTRIBUTES = struct.Struct("=QI12x")
_PARAMETERS_OFFSET = _GEOMETRY.size + 8 + _ATTRIBUTES.size
_MOST_PARAMETER_BYTES = 32764
_ATTRIBUTE = struct.Struct("=I4x3I52x")  # A CUlaunchAttribute whose value is up to three ints.
_PORTABLE_CLUSTER_BLOCKS = 8


def _check(answer: tuple[Any, ...]) -> Any:
    """The value that a driver call returned, if it succeeded."""
    if answer[0]:
        status = driver.CUresult(answer[0])
        raise RuntimeError(f"{status.name}: {driver.cuGetErrorString(status)[1].decode()}")
    return answer[-1]


@cache
def _launch_kernel() -> Any:
    """cuLaunchKernelEx, without the bindings' conversion of every argument."""
    status, address, _ = driver.cuGetProcAddress(b"cuLaunchKernelEx", 12000, 0)
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(_check((status, address))))


@cache
def _attributes(dependent: bool, cluster_blocks: int) -> tuple[bytes, Any]:
    """The end of a CUlaunchConfig, and the array that it points to."""
    wanted = []
    if dependent:
        kind = _LaunchAttribute.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        wanted.append(_ATTRIBUTE.pack(kind, 1, 0, 0))
    if cluster_blocks > 1:
        kind = _LaunchAttribute.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        wanted.append(_ATTRIBUTE.pack(kind, cluster_blocks, 1, 1))
    array = ctypes.create_string_buffer(b"".join(wanted))
    return _ATTRIBUTES.pack(ctypes.addressof(array), len(wanted)), array


class _PerThread(threading.local):
    """A launch releases the GIL, so each thread packs its own buffer."""

    def __init__(self, context: Any) -> None:
        # A new thread has no context, and the driver, unlike the runtime, does not supply one.
        _check(driver.cuCtxSetCurrent(context))
        config = ctypes.create_string_buffer(_PARAMETERS_OFFSET + _MOST_PARAMETER_BYTES)
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(config) + _PARAMETERS_OFFSET)
        self.buffers = (memoryview(config), ctypes.byref(config), ctypes.byref(parameters))


class _Mailbox:
    """A cell of pinned memory. Polling it returns sooner than a synchronisation would, and does
    not wait for later kernels in the stream."""

    def __init__(self, idle: list["_Mailbox"]) -> None:
        flags = driver.CU_MEMHOSTALLOC_PORTABLE | driver.CU_MEMHOSTALLOC_DEVICEMAP
        self.address = int(_check(driver.cuMemHostAlloc(8, flags)))
        self._cell = ctypes.c_int64.from_address(self.address)
        self._cell.value = -1
        self._idle = idle
        self.running = int(_check(driver.cuMemAlloc(8)))
        _check(driver.cuMemsetD8Async(self.running, 0, 8, driver.CU_STREAM_PER_THREAD))
        _check(driver.cuStreamSynchronize(driver.CU_STREAM_PER_THREAD))

    def wait(self, stream: int) -> int:
        cell = self._cell
        while cell.value < 0:
            for _ in range(256):
                if cell.value >= 0:
                    break
            else:  # Let other threads run, and notice a stream that has failed.
                answer = driver.cuStreamQuery(stream)
                if answer[0] != _NOT_READY:
                    _check(answer)
        number, cell.value = cell.value, -1
        self._idle.append(self)  # Never after an interrupt: the kernel may still post.
        return number


class Gpu:
    """One device. It must be the current one whenever it is used."""

    def __init__(self, index: int) -> None:
        _check(driver.cuInit(0))
        device = _check(driver.cuDeviceGet(index))

        def attribute(name: str) -> int:
            which = getattr(_Attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return _check(driver.cuDeviceGetAttribute(which, device))

        major = attribute("COMPUTE_CAPABILITY_MAJOR")
        multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        # Only whole data-centre chips have clusters beyond the portable size.
        whole = major in (9, 10) and multiprocessors >= 100
        self.target = Target(
            cluster_blocks=16 if whole else _PORTABLE_CLUSTER_BLOCKS if major >= 9 else 1,
            shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            multiprocessors=multiprocessors,
        )
        self._dependent_launch = major >= 9
        self._per_thread = _PerThread(_check(driver.cuDevicePrimaryCtxRetain(device)))
        self._functions: dict[Kernel, tuple[Any, Any]] = {}
        self._idle_mailboxes: list[_Mailbox] = []

    def expect(self, launches: Sequence[Launch]) -> None:
        def load(kernel: Kernel) -> None:
            with suppress(Exception):  # `launcher` meets it again, in the caller's thread.
                self._load(kernel)

        missing = {launch.kernel for launch in launches if launch.kernel not in self._functions}
        if len(missing) > 1:
            threads = [threading.Thread(target=load, args=(kernel,)) for kernel in missing]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()

    def launcher(self, launch: Launch) -> Launcher:
        kernel = launch.kernel
        function = (self._functions.get(kernel) or self._load(kernel))[0]
        head = _GEOMETRY.pack(launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes)
        tail = _attributes(self._dependent_launch, launch.cluster_blocks)[0] + launch.layout
        pack = struct.Struct(f"={len(head)}sQ{len(tail)}s{kernel.slots}").pack_into

        def write(script: Script, slots: Sequence[str]) -> None:
            hold = script.hold
            launching = f"{hold(_launch_kernel())}(config, {hold(function)}, parameters, None)"
            script.add(
                f"buffer, config, parameters = {hold(self._per_thread)}.buffers",
                f"{hold(pack)}(buffer, 0, {hold(head)}, stream, {hold(tail)}, {', '.join(slots)})",
                f"if status := {launching}: {hold(_check)}((status,))",
            )

        return Inlinable(write)

    def mailbox(self) -> _Mailbox:
        try:
            return self._idle_mailboxes.pop()
        except IndexError:
            self._bind_context()
            return _Mailbox(self._idle_mailboxes)

    def is_capturing(self, stream: int) -> bool:
        self._bind_context()
        return bool(_check(driver.cuStreamIsCapturing(stream)))

    def order(self, first: int, then: int) -> None:
        """Makes what is put on the stream `then` from now on wait for all that is on `first`."""
        self._bind_context()
        event = _check(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        try:
            _check(driver.cuEventRecord(event, first))
            _check(driver.cuStreamWaitEvent(then, event, 0))
        finally:
            driver.cuEventDestroy(event)

    def _bind_context(self) -> None:
        _ = self._per_thread.buffers

    def _load(self, kernel: Kernel) -> tuple[Any, Any]:
        self._bind_context()
        compiled = compiler.compile_kernel(kernel)
        handle = compiler.handle(compiled)
        static = _check(
            driver.cuFuncGetAttribute(_Function.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle)
        )
        limits = {"MAX_DYNAMIC_SHARED_SIZE_BYTES": self.target.shared_bytes - static}
        if self.target.cluster_blocks > _PORTABLE_CLUSTER_BLOCKS:
            limits["NON_PORTABLE_CLUSTER_SIZE_ALLOWED"] = 1
        for name, value in limits.items():
            which = getattr(_Function, f"CU_FUNC_ATTRIBUTE_{name}")
            _check(driver.cuFuncSetAttribute(handle, which, value))
        # The handle lives as long as `compiled` does.
        return self._functions.setdefault(kernel, (ctypes.c_void_p.from_param(handle), compiled))


@cache
def gpu(index: int) -> Gpu:
    return Gpu(index)


@cache
def gpu_count() -> int:
    _check(driver.cuInit(0))
    return _check(driver.cuDeviceGetCount())

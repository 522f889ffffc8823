"""Arrays of any other library: CuPy or NumPy views them, by DLPack or the CUDA array interface."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from math import prod
from queue import SimpleQueue
from typing import Any

import numpy as np

from cukern._arrays import describe, dlpack
from cukern._arrays.library import Detour
from cukern._dispatch import argument_names, call, device_at
from cukern._dtypes import BFLOAT16
from cukern._plan import Array, Operation, Options


def forward(
    operation: Operation, operands: Sequence[Any], outs: Sequence[Array], options: Options
) -> Any:
    count = len(operands)
    with ExitStack() as loans:
        views = tuple(
            loans.enter_context(_borrow(operand, name, writes=slot >= count))
            if describe(operand)[0] in (Detour.FOREIGN, Detour.JAX)
            else operand
            for slot, (operand, name) in enumerate(
                zip((*operands, *outs), argument_names(operation, len(outs)))
            )
        )
        results = call(operation, views[:count], views[count:], options)
    if not outs:
        return results
    return outs[0] if len(outs) == 1 else tuple(outs)


@contextmanager
def _borrow(array: Any, name: str, writes: bool) -> Iterator[Array]:
    """A view of `array` that work on CuPy's current stream may use."""
    export = None
    if hasattr(array, "__dlpack__"):
        if (kind := array.__dlpack_device__()[0]) not in dlpack.HOST_DEVICES + dlpack.GPU_DEVICES:
            raise TypeError(f"{name} is on DLPack device type {int(kind)}; expected CUDA or a CPU")
        export = dlpack.Export(array)
        if export.on_host:
            view = export.to_numpy()
            _require_writable(name, export.writable or not writes)
            yield view
            return

    import cupy

    if export:
        view = cupy.from_dlpack(export)  # The producer makes the current stream wait.
        writable, producer = export.writable, None
    else:
        interface = array.__cuda_array_interface__
        view = _view_of_interface(interface, array, name)
        writable, producer = not interface["data"][1], interface.get("stream")
    _require_writable(name, writable or not writes)

    with view.device:
        gpu: Any = device_at(view.device.id)
        stream = cupy.cuda.get_current_stream()
        if gpu.is_capturing(stream.ptr):  # A graph can neither wait for nor hold what is outside.
            yield view
            return
        # The interface's 1 and 2 are the driver's own handles of the default streams.
        if producer is not None:
            gpu.order(producer, stream.ptr)
    try:
        yield view
    finally:
        with view.device:
            if producer is not None:
                gpu.order(stream.ptr, producer)
            # The producer may reuse the memory as soon as the view is gone, on any stream.
            finished = stream.record(cupy.cuda.Event(block=True, disable_timing=True))
        _keeper().put((view, finished))


@cache
def _keeper() -> SimpleQueue[tuple[Array, Any]]:
    """A thread holds each view that is put here until the event beside it has passed."""
    loans: SimpleQueue[tuple[Array, Any]] = SimpleQueue()

    def hold(view: Array, finished: Any) -> None:
        with suppress(RuntimeError), view.device:  # The caller's next use of the GPU reports it.
            finished.synchronize()

    def keep() -> None:
        while True:
            hold(*loans.get())

    threading.Thread(target=keep, name="cukern-keeper", daemon=True).start()
    return loans


def _require_writable(name: str, holds: bool) -> None:
    if not holds:
        raise ValueError(f"{name} is read-only; expected an array that can be written")


def _view_of_interface(interface: dict[str, Any], owner: Any, name: str) -> Array:
    """As `cupy.asarray`, which would wait for the producer's stream and refuse bfloat16."""
    import cupy

    if interface.get("mask") is not None:
        raise TypeError(f"{name} has a mask, which would be lost; pass a filled array instead")
    if interface.get("stream") == 0:
        raise ValueError(f"{name} names stream 0, which its interface forbids; expected 1 or 2")
    typestr = interface["typestr"]
    dtype = BFLOAT16.numpy if typestr == "<V2" else np.dtype(typestr)  # As PyTorch exports it.
    if not dtype.isnative:
        raise TypeError(f"{name} has dtype {typestr}; expected a little-endian one")
    shape, strides = tuple(interface["shape"]), interface.get("strides")
    if 0 in shape:  # It has no address, and so no device.
        return cupy.ndarray(shape, dtype)
    size = dtype.itemsize * prod(shape)
    memory = cupy.cuda.UnownedMemory(interface["data"][0], size, owner)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)

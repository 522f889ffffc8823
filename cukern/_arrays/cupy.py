"""CuPy arrays."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import Any

import cupy
import numpy as np

from cukern._arrays.library import Allocator, Library
from cukern._dtypes import FLOAT8, UINT8
from cukern._layout import Ints, dense_strides
from cukern._plan import Array, ArraySpec
from cukern._script import Hold

_new = cupy.ndarray.__mro__[1].__new__


def _allocate(shape: Ints, strides: Ints | None, dtype: np.dtype[Any]) -> Array:
    """`cupy.ndarray(...)` by the two undocumented steps that it takes, in a third less time."""
    array = _new(cupy.ndarray)
    if strides is None:
        array._init(shape, dtype)
    else:
        array._init(shape, dtype, cupy.cuda.alloc(prod(shape) * dtype.itemsize), strides)
    return array


def _is_capturing(stream: int) -> bool:
    return stream != 0 and cupy.cuda.get_current_stream().is_capturing()


class CuPy(Library):
    """Its pool knows nothing of graphs, and would hand out memory that a replay still writes.

    So under capture, temporaries come from the driver's allocator, which gives them to the graph.
    """

    strides_count_bytes = True
    address = "{}.data.ptr"

    def likeness(self, name: str, array: Array, hold: Hold) -> str:
        return (
            f"type({name}) is {hold(type(array))} and {name}.dtype is {hold(array.dtype)}"
            f" and {name}.shape == {hold(array.shape)} and {name}.strides == {hold(array.strides)}"
            f" and {name}.data.device_id == {hold(array.data.device_id)}"
        )

    def allocator(self, spec: ArraySpec) -> Allocator:
        dtype = (UINT8 if spec.dtype is FLOAT8 else spec.dtype).numpy  # CuPy has no float8.
        if 0 in spec.shape or spec.strides == dense_strides(spec.shape):
            return _allocate, None, dtype
        return _allocate, tuple([step * dtype.itemsize for step in spec.strides]), dtype

    def scratch(self, size: int, stream: int) -> tuple[Any, int]:
        memory = (cupy.cuda.malloc_async if _is_capturing(stream) else cupy.cuda.alloc)(size)
        return memory, memory.ptr

    def temporaries(self) -> AbstractContextManager[Any]:
        capturing = _is_capturing(cupy.cuda.get_current_stream().ptr)
        return cupy.cuda.using_allocator(cupy.cuda.malloc_async) if capturing else nullcontext()

    def stream_getter(self, device: int | None) -> Callable[[], int]:
        current = cupy.cuda.get_current_stream
        return lambda: current(device).ptr

    def current_device(self) -> int:
        return cupy.cuda.runtime.getDevice()

    def using_device(self, device: int | None) -> AbstractContextManager[Any]:
        return cupy.cuda.Device(device)

    def to_numpy(self, array: Array) -> np.ndarray[Any, Any]:
        return array.get()


CUPY = CuPy()


def describe(array: Array) -> tuple[Hashable, int]:
    data = array.data
    address = data.ptr
    return (CUPY, data.device_id, array.dtype, array.shape, array.strides, address & 15), address

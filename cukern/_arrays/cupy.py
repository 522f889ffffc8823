"""CuPy arrays."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import partial
from operator import attrgetter
from typing import Any

import cupy
import numpy as np

from cukern._arrays.library import Library
from cukern._dtypes import FLOAT8, UINT8
from cukern._layout import dense_strides
from cukern._plan import Array, ArraySpec


class CuPy(Library):
    strides_count_bytes = True
    address = attrgetter("data.ptr")

    def allocator(self, spec: ArraySpec) -> Callable[[], Array]:
        dtype = (UINT8 if spec.dtype is FLOAT8 else spec.dtype).numpy  # CuPy has no float8.
        if 0 in spec.shape or spec.strides == dense_strides(spec.shape):
            return partial(cupy.ndarray, spec.shape, dtype)
        strides = tuple([step * dtype.itemsize for step in spec.strides])
        size = spec.span_bytes
        return lambda: cupy.ndarray(spec.shape, dtype, cupy.cuda.alloc(size), strides)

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

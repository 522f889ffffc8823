"""CuPy arrays."""

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import cupy
import numpy as np

from cukern._arrays.library import Library
from cukern._dtypes import FLOAT8, UINT8
from cukern._layout import dense_strides
from cukern._plan import Array, ArraySpec
from cukern._script import Hold


def _is_capturing(stream: int) -> bool:
    return stream != 0 and cupy.cuda.get_current_stream().is_capturing()


def _temporary(size: int, stream: int) -> Any:
    return (cupy.cuda.malloc_async if _is_capturing(stream) else cupy.cuda.alloc)(size)


class CuPy(Library):
    """Its pool knows nothing of graphs, and would hand out memory that a replay still writes.

    So under capture, temporaries come from the driver's allocator, which gives them to the graph.
    """

    strides_count_bytes = True

    def likeness(self, name: str, array: Array, hold: Hold) -> str:
        # `flags.c_contiguous` without making the flags, which CuPy does not document.
        strides = "_c_contiguous" if array._c_contiguous else f"strides == {hold(array.strides)}"
        return (
            f"type({name}) is {hold(type(array))} and {name}.dtype is {hold(array.dtype)}"
            f" and {name}.shape == {hold(array.shape)} and {name}.{strides}"
            f" and {name}.data.device_id == {hold(array.data.device_id)}"
        )

    def address(self, name: str) -> str:
        return f"{name}.data.ptr"

    def allocation(self, name: str, shape: str, spec: ArraySpec, hold: Hold) -> str:
        dtype = (UINT8 if spec.dtype is FLOAT8 else spec.dtype).numpy  # CuPy has no float8.
        arguments = f"{shape}, {hold(dtype)}"
        if 0 not in spec.shape and spec.strides != dense_strides(spec.shape):
            strides = tuple([step * dtype.itemsize for step in spec.strides])
            arguments += f", {hold(cupy.cuda.alloc)}({hold(spec.span_bytes)}), {hold(strides)}"
        # The two undocumented steps of `cupy.ndarray(...)`, which takes nearly twice as long.
        new = f"{hold(cupy.ndarray.__base__.__new__)}({hold(cupy.ndarray)})"
        return f"{name} = {new}; {name}._init({arguments})"

    def scratch(self, name: str, size: int, hold: Hold) -> str:
        return f"({name} := {hold(_temporary)}({hold(size)}, stream)).ptr"

    def stream(self, device: int | None, hold: Hold) -> str:
        return f"{hold(cupy.cuda.get_current_stream)}({hold(device)}).ptr"

    def temporaries(self) -> AbstractContextManager[Any]:
        capturing = _is_capturing(cupy.cuda.get_current_stream().ptr)
        return cupy.cuda.using_allocator(cupy.cuda.malloc_async) if capturing else nullcontext()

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

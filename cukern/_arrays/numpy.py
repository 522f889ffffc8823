"""NumPy arrays, which only the simulator uses in place."""

import os
import warnings
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from math import prod
from typing import Any

import numpy as np

from cukern._arrays import is_element_aligned
from cukern._arrays.library import Detour, Library
from cukern._layout import PACK_BYTES, Ints
from cukern._plan import Array, ArraySpec
from cukern._runtime import install
from cukern._script import Hold


@cache
def simulates() -> bool:
    """Whether host arrays go to the simulator. The first to do so unasked brings a warning."""
    if os.environ.get("CUKERN_SIMULATE") == "1":
        return True
    if obstacle := install.obstacle():
        message = f"cukern is running its kernels on a slow CPU simulator, because {obstacle}"
        warnings.warn(f"{message} (CUKERN_SIMULATE=1 silences this)", RuntimeWarning, stacklevel=2)
    return obstacle is not None


class NumPy(Library):
    strides_count_bytes = True

    def likeness(self, name: str, array: Array, hold: Hold) -> str:
        kind, signature = hold(type(array)), hold(describe(array)[0])
        return f"type({name}) is {kind} and {hold(describe)}({name})[0] == {signature}"

    def address(self, name: str) -> str:
        return f"{name}.ctypes.data"

    def allocation(self, name: str, shape: str, spec: ArraySpec, hold: Hold) -> str:
        return f"{name} = {hold(self._allocate)}({shape}, {hold(spec)})"

    def scratch(self, name: str, size: int, hold: Hold) -> str:
        return self.address(f"({name} := {hold(self)}.allocate_bytes({hold(size)}))")

    def stream(self, device: int | None, hold: Hold) -> str:
        return "0"

    def _allocate(self, shape: Ints, spec: ArraySpec) -> Array:
        size = prod(shape) * spec.dtype.itemsize
        strides = [step * spec.dtype.itemsize for step in spec.strides] if size else None
        return np.ndarray(shape, spec.dtype.numpy, self.allocate_bytes(size), 0, strides)

    def allocate_bytes(self, size: int) -> Array:
        """Aligned memory that ends on a whole pack, as a GPU's does."""
        return np.empty(-(-size // PACK_BYTES), np.complex128).view(np.uint8)

    def current_device(self) -> None:
        return None

    def using_device(self, device: int | None) -> AbstractContextManager[Any]:
        return nullcontext()

    def to_numpy(self, array: Array) -> np.ndarray[Any, Any]:
        return array

    def prepare_to_write(self, array: Array, name: str) -> None:
        if not array.flags.writeable:
            raise ValueError(f"{name} is read-only; expected an array that can be written")


NUMPY = NumPy()


def is_plain(array: np.ndarray[Any, Any]) -> bool:
    """Whether a kernel could read the bytes of `array` as they are."""
    size = array.itemsize or 1
    aligned = is_element_aligned(size, array.ctypes.data, array.shape, array.strides, size)
    return array.dtype.isnative and aligned


def describe(array: np.ndarray[Any, Any]) -> tuple[Hashable, int]:
    if not is_plain(array):
        return Detour.HOST, 0
    address = array.ctypes.data
    return (NUMPY, None, array.dtype, array.shape, array.strides, address % PACK_BYTES), address

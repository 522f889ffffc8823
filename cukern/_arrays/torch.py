"""PyTorch tensors."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from cukern import _dtypes
from cukern._arrays.library import Detour, Library
from cukern._plan import Array, ArraySpec

# PyTorch does not document these two, which the code that torch.compile generates also calls.
# Their public counterparts cost a microsecond and four microseconds more.
_UNDOCUMENTED = {
    "empty_strided": lambda: torch._C._dynamo.guards._empty_strided_cuda,
    "current_stream": lambda: torch._C._cuda_getCurrentRawStream,
}

_is_grad_enabled = torch.is_grad_enabled


class Torch(Library):
    strides_count_bytes = False
    address = staticmethod(torch.Tensor.data_ptr)

    def allocator(self, spec: ArraySpec) -> Callable[[], Array]:
        dtype = getattr(torch, spec.dtype.name)
        return partial(_UNDOCUMENTED["empty_strided"](), spec.shape, spec.strides, dtype)

    def stream_getter(self, device: int | None) -> Callable[[], int]:
        return partial(_UNDOCUMENTED["current_stream"](), device)

    def current_device(self) -> int:
        return torch.cuda.current_device()

    def using_device(self, device: int | None) -> AbstractContextManager[Any]:
        return torch.cuda.device(device)

    def to_numpy(self, array: Array) -> np.ndarray[Any, Any]:
        """For a CPU tensor, a view."""
        array = array.detach().cpu()
        if array.dtype is torch.bfloat16:
            return array.view(torch.int16).numpy().view(_dtypes.BFLOAT16.numpy)
        return array.numpy()

    def from_numpy(self, array: np.ndarray[Any, Any]) -> Array:
        """A CPU tensor that shares the array's memory."""
        if array.dtype.name in (_dtypes.BFLOAT16.name, _dtypes.FLOAT8.name):
            bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
            return bits.view(getattr(torch, array.dtype.name))
        return torch.from_numpy(array)

    def prepare_to_write(self, array: Array, name: str) -> None:
        torch.autograd.graph.increment_version(array)  # Autograd may have saved its old values.


TORCH = Torch()


def is_virtual(kind: Any) -> bool:
    """Whether tensors of this type act through the dispatcher, as torch.compile's fakes do."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def describe(tensor: Array) -> tuple[Hashable, int]:
    dtype = tensor.dtype
    # The level is undocumented too, and spares every call the look-up of a tangent.
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError(
            "a tensor has a tangent, but cukern has no forward-mode derivatives; use backward()"
        )
    if tensor.requires_grad and _is_grad_enabled():
        return Detour.GRADIENT, 0
    if tensor.is_neg() or (dtype.is_complex and tensor.is_conj()):
        return Detour.LAZY, 0
    if not tensor.is_cuda:
        return Detour.HOST, 0
    address = tensor.data_ptr()
    return (TORCH, tensor.get_device(), dtype, tensor.shape, tensor.stride(), address & 15), address

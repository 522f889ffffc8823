"""PyTorch tensors."""

from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from cukern import _dtypes
from cukern._arrays.library import Detour, Library
from cukern._plan import Array, ArraySpec
from cukern._script import Hold

# PyTorch does not document the names in these two, which it made for torch.compile. Each has a
# public counterpart that costs a call one to four microseconds more.
_core, _guards = torch._C, torch._C._dynamo.guards

_is_grad_enabled = torch.is_grad_enabled
# Whether a transform of torch.func is running. PyTorch has no documented way to tell.
is_transformed = _core._are_functorch_transforms_active


class Torch(Library):
    strides_count_bytes = False

    def likeness(self, name: str, array: Array, hold: Hold) -> str:
        # It compares type, dtype, device, shape, strides, `requires_grad` and dispatch keys.
        guards = _guards.TensorGuards(array, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        alike = f"{hold(guards.check)}({name}) and {hold(forward_ad)}._current_level < 0"
        return f"{alike} and not {hold(_is_grad_enabled)}()" if array.requires_grad else alike

    def address(self, name: str) -> str:
        return f"{name}.data_ptr()"

    def allocation(self, name: str, shape: str, spec: ArraySpec, hold: Hold) -> str:
        empty, dtype = _guards._empty_strided_cuda, getattr(torch, spec.dtype.name)
        return f"{name} = {hold(empty)}({shape}, {hold(spec.strides)}, {hold(dtype)})"

    def scratch(self, name: str, size: int, hold: Hold) -> str:
        empty = f"{hold(_guards._empty_strided_cuda)}({hold((size,))}, (1,), {hold(torch.uint8)})"
        return self.address(f"({name} := {empty})")

    def stream(self, device: int | None, hold: Hold) -> str:
        return f"{hold(_core._cuda_getCurrentRawStream)}({hold(device)})"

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


def refuse_transforms() -> None:
    """Raises where PyTorch would need more of a call than its results and its backward pass."""
    if is_transformed():
        raise NotImplementedError(
            "cukern does not work under the transforms of torch.func; use backward(), or a batch"
        )
    if torch.jit.is_tracing():
        raise RuntimeError(
            "TorchScript would trace a result of cukern's as a constant; use torch.compile"
        )


def describe(tensor: Array) -> tuple[Hashable, int]:
    refuse_transforms()
    dtype = tensor.dtype
    # The level is undocumented too, and spares every call the look-up of a tangent.
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError(
            "a tensor has a tangent, but cukern has no forward-mode derivatives; use backward()"
        )
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError("a tensor is sparse or nested; expected a dense one")
    if tensor.requires_grad and _is_grad_enabled():
        return Detour.GRADIENT, 0
    if tensor.is_neg() or (dtype.is_complex and tensor.is_conj()):
        return Detour.LAZY, 0
    if not tensor.is_cuda:
        return Detour.HOST, 0
    address = tensor.data_ptr()
    return (TORCH, tensor.get_device(), dtype, tensor.shape, tensor.stride(), address & 15), address

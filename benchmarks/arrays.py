"""Random data, made by PyTorch where it is used, and shared with the other libraries."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

Shape = tuple[int, ...]

DTYPES = {
    "bool": torch.bool,
    "u8": torch.uint8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}

# Each makes a view of the given shape, from a dense array that `new` makes.
LAYOUTS: dict[str, Callable[[Callable[..., Tensor], Shape], Tensor]] = {
    "dense": lambda new, shape: new(*shape),
    "misaligned": lambda new, shape: new(math.prod(shape) + 1)[1:].view(shape),
    "sliced": lambda new, shape: new(*shape[:-1], shape[-1] + 1)[..., 1:],
    "stepped": lambda new, shape: new(*shape[:-1], shape[-1] * 2)[..., ::2],
    "transposed": lambda new, shape: new(*shape[:-2], shape[-1], shape[-2]).mT,
    "of QKV": lambda new, shape: new(shape[0], 3, *shape[1:])[:, 0],
}


@dataclass(frozen=True)
class Data:
    device: str
    tiny: bool = False  # Cut every shape down to what the simulator runs in a moment.

    def array(
        self, dtype: str, shape: Shape, layout: str = "dense", density: float | None = None
    ) -> Tensor:
        """Normal floats or uniform integers; or, with a `density`, that share of ones in zeros."""

        def new(*extents: int) -> Tensor:
            array = torch.empty(extents, dtype=DTYPES[dtype], device=self.device)
            if density is not None:
                return array.bernoulli_(density)
            return array.normal_() if array.is_floating_point() else array.random_()

        return LAYOUTS[layout](new, self.fit(shape))

    def weight(self, dtype: str, width: int) -> Tensor:
        return self.array(dtype, (width,)).uniform_(0.5, 1.5)

    def fit(self, shape: Shape) -> Shape:
        return (*(min(n, 8) for n in shape[:-1]), min(shape[-1], 256)) if self.tiny else shape


def to_cupy(tensor: Tensor) -> Any:
    import cupy

    storage, size = tensor.untyped_storage(), tensor.element_size()
    memory = cupy.cuda.UnownedMemory(storage.data_ptr(), storage.nbytes(), tensor)
    pointer = cupy.cuda.MemoryPointer(memory, tensor.storage_offset() * size)
    strides = tuple(step * size for step in tensor.stride())
    return cupy.ndarray(tuple(tensor.shape), _numpy_dtype(tensor), pointer, strides)


def to_jax(tensor: Tensor) -> Any:
    import jax

    return jax.dlpack.from_dlpack(tensor.contiguous())  # JAX has no views.


def to_numpy(tensor: Tensor) -> Any:
    return tensor.cpu().contiguous().view(torch.uint8).numpy().view(_numpy_dtype(tensor))


def duplicate(tensor: Tensor) -> Tensor:
    """A copy with the same strides, gaps included."""
    shape, strides = tensor.shape, tensor.stride()
    return tensor.new_empty_strided(shape, strides).copy_(tensor)


def to_tensor(array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array.detach()
    if array.dtype == ml_dtypes.bfloat16 and not hasattr(array, "block_until_ready"):
        return to_tensor(array.view(np.int16)).view(torch.bfloat16)
    if isinstance(array, np.ndarray | np.generic):
        return torch.as_tensor(array)
    return torch.from_dlpack(array)


def _numpy_dtype(tensor: Tensor) -> np.dtype[Any]:
    return np.dtype(str(tensor.dtype).removeprefix("torch."))  # ml_dtypes registers "bfloat16".

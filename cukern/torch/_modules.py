"""The norms as modules."""

from typing import Any

import torch
from torch import Tensor, nn

from cukern._arguments import Axis
from cukern.norms import layer_norm, rms_norm

# Autocast runs layer_norm in float32 on a GPU, and in some versions of PyTorch rms_norm too. No
# documented function says which.
_WIDENS_RMS_NORM = torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA")
_EPS32, _EPS64 = torch.finfo(torch.float32).eps, torch.finfo(torch.float64).eps


def autocast_widens(x: Tensor) -> bool:
    """Whether autocast would hand `x` as a float32 to the operations that it keeps in float32."""
    return torch.is_autocast_enabled("cuda") and x.is_cuda and x.dtype is not torch.float64


def _axis(x: Tensor, shape: tuple[int, ...]) -> Axis:
    rank = len(shape)
    if rank == 1 and x.ndim and x.shape[-1] == shape[0]:  # Slicing a shape is slow.
        return -1
    if x.shape[-rank:] != shape:
        raise ValueError(f"input has shape {tuple(x.shape)}; expected one that ends in {shape}")
    return tuple(range(-rank, 0))


def forward_layer_norm(module: Any, x: Tensor) -> Tensor:
    return layer_norm(
        x.contiguous(),  # PyTorch's result is, and models call `view` on it.
        module.weight,
        module.bias,
        axis=_axis(x, module.normalized_shape),
        eps=module.eps,
        dtype=torch.float32 if autocast_widens(x) else None,
    )


def forward_rms_norm(module: Any, x: Tensor) -> Tensor:
    eps = module.eps
    return rms_norm(
        x.contiguous(),
        module.weight,
        axis=_axis(x, module.normalized_shape),
        eps=(_EPS64 if x.dtype is torch.float64 else _EPS32) if eps is None else eps,
        dtype=torch.float32 if _WIDENS_RMS_NORM and autocast_widens(x) else None,
    )


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm`, with its constructor, state dict and dtypes under autocast.

    Examples
    --------
    >>> import torch
    >>> LayerNorm(2, eps=0)(torch.tensor([1.0, 3.0])).tolist()
    [-1.0, 1.0]
    """

    def forward(self, input: Tensor) -> Tensor:
        return forward_layer_norm(self, input)


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm`, with its constructor, state dict and dtypes under autocast.

    Examples
    --------
    >>> import torch
    >>> RMSNorm(2, eps=0)(torch.tensor([4.0, -4.0])).tolist()
    [1.0, -1.0]
    """

    def forward(self, input: Tensor) -> Tensor:
        return forward_rms_norm(self, input)

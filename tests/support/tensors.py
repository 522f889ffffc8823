"""Tensors where the tests' kernels run, and PyTorch's own functions as references."""

import pytest
import torch
import torch.nn.functional as F

from cukern._arrays.numpy import simulates
from cukern._layout import PACK_BYTES

DEVICE = "cpu" if simulates() else "cuda"

# TorchScript's tracer has no public name, but TensorBoard and the older ONNX exporter run it.
jit_trace = torch.jit._trace.trace


def randn(*shape, dtype=torch.float64, mean=0):
    """A leaf that requires a gradient. A kernel may read all of its last pack, so that is set."""
    values = (torch.randn(shape, dtype=torch.float64).to(dtype) + mean).flatten()
    memory = F.pad(values, (0, -len(values) % (PACK_BYTES // dtype.itemsize)), value=torch.nan)
    return memory.to(DEVICE)[: len(values)].view(shape).detach().requires_grad_()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def torch_norm(name, x, weight=None, bias=None, *, axis=-1, eps=None, weight_offset=0.0):
    """The norm that cukern's function `name` takes, in elementary operations."""
    centred = "layer" in name
    axes = sorted(a % x.ndim for a in (axis if isinstance(axis, tuple) else (axis,)))
    along = [extent if i in axes else 1 for i, extent in enumerate(x.shape)]
    eps = (1e-5 if centred else 1e-6) if eps is None else eps
    x = x - x.mean(axes, keepdim=True) if centred else x
    x = x / (x.square().mean(axes, keepdim=True) + eps).sqrt()
    x = x if weight is None else x * (weight.reshape(along) + weight_offset)
    return x if bias is None else x + bias.reshape(along)


def torch_activation(name):
    return getattr(F, name.replace("hard_", "hard").replace("log_", "log"))


@torch.no_grad()
def randomised(module):
    """Norms start as ones and zeros, which would hide a mistake in the use of them."""
    for parameter in module.parameters():
        if parameter.ndim == 1 or not any(module.children()):
            parameter.normal_()
    return module

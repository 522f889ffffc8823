"""PyTorch modules that run cukern's kernels, and `patch`, which puts them into a model."""

from cukern.torch._modules import LayerNorm, RMSNorm
from cukern.torch._patch import Report, patch

__all__ = ["LayerNorm", "RMSNorm", "Report", "patch"]

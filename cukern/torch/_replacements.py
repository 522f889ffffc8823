"""The `forward` that `patch` gives each kind of module."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cukern import activations as ck
from cukern._arrays.numpy import simulates
from cukern._arrays.torch import is_transformed
from cukern.norms import add_layer_norm, rms_norm
from cukern.torch._modules import autocast_widens, forward_layer_norm, forward_rms_norm

# Below this many elements a GPU waits for the host. There a single operation of PyTorch's is as
# cheap to call as cukern's, and its node of autograd's graph is cheaper than one in Python.
LARGE = 1 << 23


def _takes(x: Any) -> bool:
    """Whether cukern should have `x`. A compiler does better with operations that it can fuse."""
    return (
        not torch.compiler.is_dynamo_compiling()
        and type(x) is Tensor
        and (x.is_cuda or (x.is_cpu and simulates()))
        and x.is_floating_point()
        and not (x.is_nested or is_transformed() or torch.jit.is_tracing())
    )


def _is_small(x: Any) -> bool:
    return x.is_cuda and x.numel() < LARGE


def _is_bare(module: Any) -> bool:
    """Whether a call to `module` is only its patched `forward`, so that a kernel may absorb it."""
    return issubclass(type(module), Single) and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


class Patched:
    """Comes before a module's own class, whose `forward` serves for what cukern does not take."""

    original: Any
    function: str  # The one of cukern's that it calls.

    @staticmethod
    def objection(module: Any) -> str | None:
        """Why this instance of a recognised class must stay as it is."""
        return None


class Replacement(NamedTuple):
    function: str
    forward: Callable[[Any, Tensor], Tensor]
    gated: Callable[[Any, Tensor, Tensor], Tensor] | None = None
    # Whether it is quicker than the original on a small tensor: without gradients, and with.
    wins_when_small: tuple[bool, bool] = (False, False)


class Single(Patched):
    """A module that is one of cukern's functions."""

    replacement: Replacement

    def forward(self, input: Tensor) -> Tensor:
        _, forward, _, wins_when_small = self.replacement
        if _takes(input) and (wins_when_small[torch.is_grad_enabled()] or not _is_small(input)):
            return forward(self, input)
        return self.original.forward(self, input)

    @staticmethod
    def objection(module: Any) -> str | None:
        if getattr(module, "inplace", False):
            return "it works in place"
        if isinstance(module, torch.nn.Softplus) and module.threshold < 20:
            return "its threshold changes the result"
        return None


class LlamaNorm(Patched):
    function = "rms_norm"

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        if not _takes(hidden_states):
            return self.original.forward(self, hidden_states)
        x, weight = hidden_states, self.weight
        dtype = None if weight.dtype is x.dtype else torch.promote_types(weight.dtype, x.dtype)
        return rms_norm(x, weight, eps=self.variance_epsilon, dtype=dtype)

    @staticmethod
    def objection(module: Any) -> str | None:
        return None if module.weight.ndim == 1 else "its weight is not a vector"


class LlamaMlp(Patched):
    function = "swiglu or geglu"

    def forward(self: Any, x: Tensor) -> Tensor:
        gate, up, activation = self.gate_proj(x), self.up_proj(x), self.act_fn
        if _takes(gate) and _is_bare(activation) and (gated := activation.replacement.gated):
            return self.down_proj(gated(activation, up, gate))
        return self.down_proj(activation(gate) * up)

    @staticmethod
    def objection(module: Any) -> str | None:
        can_gate = _is_bare(module.act_fn) and module.act_fn.replacement.gated
        return None if can_gate else "its activation has hooks, or no gated form"


class BertOutput(Patched):
    """A linear layer, dropout, and the LayerNorm of their sum with a residual."""

    function = "add_layer_norm"

    def forward(self: Any, hidden_states: Tensor, input_tensor: Tensor) -> Tensor:
        x, norm = self.dropout(self.dense(hidden_states)), self.LayerNorm
        if not (
            _takes(x)
            and not (torch.is_grad_enabled() and _is_small(x))
            and _is_bare(norm)
            and type(input_tensor) is Tensor
            and x.shape == input_tensor.shape
        ):
            return norm(x + input_tensor)
        dtype = None if x.dtype is input_tensor.dtype else torch.result_type(x, input_tensor)
        if autocast_widens(x) and dtype is not torch.float64:
            dtype = torch.float32
        return add_layer_norm(x, input_tensor, norm.weight, norm.bias, eps=norm.eps, dtype=dtype)[0]

    @staticmethod
    def objection(module: Any) -> str | None:
        norm = module.LayerNorm
        can_add = _is_bare(norm) and norm.function == "layer_norm"
        return None if can_add and len(norm.normalized_shape) == 1 else "its norm is not plain"


def _widened(x: Tensor) -> Tensor:
    return x.float() if autocast_widens(x) else x


def _gelu(approximate: Callable[[Any], Any]) -> Replacement:
    return Replacement(
        "gelu",
        lambda m, x: ck.gelu(x, approximate(m)),
        lambda m, x, gate: ck.geglu(x, gate=gate, approximate=approximate(m)),
    )


def _activation(function: Callable[..., Tensor], *attributes: str) -> Replacement:
    """`attributes` of the module are the function's parameters."""
    return Replacement(
        function.__name__, lambda m, x: function(x, *[getattr(m, name) for name in attributes])
    )


_NORMS = "torch.nn.modules.normalization."
_TORCH = "torch.nn.modules.activation."
_HF = "transformers.activations."
_SILU = _activation(ck.silu)._replace(gated=lambda m, x, gate: ck.swiglu(x, gate=gate))
_TANH_GELU = _gelu(lambda m: "tanh")

# By the module and name of their class, so that `transformers` need not be imported.
SINGLES = {
    _NORMS + "LayerNorm": Replacement("layer_norm", forward_layer_norm, None, (True, False)),
    _NORMS + "RMSNorm": Replacement("rms_norm", forward_rms_norm, None, (True, False)),
    _TORCH + "CELU": _activation(ck.celu, "alpha"),
    _TORCH + "ELU": _activation(ck.elu, "alpha"),
    _TORCH + "GELU": _gelu(lambda m: m.approximate),
    _TORCH + "Hardshrink": _activation(ck.hardshrink, "lambd"),
    _TORCH + "Hardsigmoid": _activation(ck.hard_sigmoid),
    _TORCH + "Hardswish": _activation(ck.hard_swish),
    _TORCH + "Hardtanh": _activation(ck.hardtanh, "min_val", "max_val"),
    _TORCH + "LeakyReLU": _activation(ck.leaky_relu, "negative_slope"),
    _TORCH + "LogSigmoid": _activation(ck.log_sigmoid),
    _TORCH + "Mish": _activation(ck.mish),
    _TORCH + "ReLU6": _activation(ck.hardtanh, "min_val", "max_val"),
    _TORCH + "SELU": _activation(ck.selu),
    _TORCH + "SiLU": _SILU,
    _TORCH + "Softplus": Replacement("softplus", lambda m, x: ck.softplus(_widened(x), m.beta)),
    _TORCH + "Softshrink": _activation(ck.softshrink, "lambd"),
    _TORCH + "Threshold": _activation(ck.threshold, "threshold", "value"),
    _HF + "GELUActivation": _gelu(lambda m: "none"),
    _HF + "GELUTanh": _TANH_GELU,
    _HF + "SiLUActivation": _SILU,
    # The originals of these are several operations.
    _TORCH + "Softsign": _activation(ck.softsign)._replace(wins_when_small=(True, True)),
    _TORCH + "Tanhshrink": _activation(ck.tanhshrink)._replace(wins_when_small=(True, False)),
    _HF + "NewGELUActivation": Replacement(
        "gelu", lambda m, x: ck.gelu(_widened(x), "tanh"), _TANH_GELU.gated, (True, True)
    ),
}

# Many models of `transformers` copy one's `forward`. By how their names end: that class, and ours.
COPIES: dict[str, tuple[str, str, type]] = {
    "RMSNorm": ("llama", "LlamaRMSNorm", LlamaNorm),
    "MLP": ("llama", "LlamaMLP", LlamaMlp),
    "Output": ("bert", "BertOutput", BertOutput),
}

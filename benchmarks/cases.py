"""A case of each family: its data, and what a user of each library would write."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import cukern as ck
from benchmarks.arrays import Data, Shape
from benchmarks.results import OURS

Call = Callable[..., Any]
Tensors = Sequence[Tensor]


def _bytes(arrays: Iterable[Tensor]) -> int:
    return sum(array.nbytes for array in arrays)


@dataclass(frozen=True, eq=False)
class Case:
    function: str
    dtype: str
    shape: Shape
    detail: str
    make: Callable[[Data], Tensors]
    # By library. Those of "cupy", "jax" and "liger" take the library's module first.
    calls: dict[str, Call]
    layout: str = "dense"
    without: frozenset[str] = frozenset({"ck/numpy"})  # Contenders that sit this case out.
    # The least speed, as a multiple of that of "copy" or of a peer.
    targets: dict[str, float] = field(default_factory=dict)
    # Gives the exact result. Without it, PyTorch's call on wider floats is the reference.
    exact: Call | None = None
    reference: Call | None = None  # Stands in for PyTorch's call there, where that is too coarse.
    # Does what is not to be timed, and returns what is.
    bind: Callable[[Call, Sequence[Any]], Callable[[], Any]] = lambda f, args: partial(f, *args)
    # The bytes that must move, given the inputs and the results; None if that has no one answer.
    traffic: Callable[[Tensors, Tensors], int | None] = lambda ins, outs: _bytes([*ins, *outs])

    @property
    def name(self) -> str:
        layout = "" if self.layout == "dense" else self.layout
        parts = (self.function, self.dtype, "x".join(map(str, self.shape)), layout, self.detail)
        return " ".join(filter(None, parts))

    def aiming(self, targets: dict[str, float]) -> "Case":
        return replace(self, targets=self.targets | targets)

    def lacking(self, *contenders: str) -> "Case":
        return replace(self, without=self.without | set(contenders))

    def entering(self, ours: str) -> "Case":
        """With cukern on one library's arrays alone."""
        return replace(self, without=(self.without | set(OURS)) - {ours})


def _for_cupy_and_jax(call: Call) -> dict[str, Call]:
    """The calls for an expression that takes a NumPy-like module first."""
    return {"cupy": call, "jax": lambda jax, *arrays: call(jax.numpy, *arrays)}


# Norms

_RSQRT_MODULES = {"cupy": "cupyx", "jax.numpy": "jax.lax"}


def _array_norm(xp: Any, x: Any, weight: Any, bias: Any = None, axis: int = -1) -> Any:
    """LayerNorm if there is a bias, and RMSNorm otherwise."""
    wide = np.float64 if x.dtype == np.float64 else np.float32
    rsqrt = import_module(_RSQRT_MODULES[xp.__name__]).rsqrt
    along = (-1,) + (1,) * (x.ndim - 1 - axis % x.ndim)
    y = x.astype(wide, copy=False)
    if bias is not None:
        y = y - y.mean(axis, keepdims=True)
    y = y * rsqrt((y * y).mean(axis, keepdims=True) + (1e-6 if bias is None else 1e-5))
    y = y * weight.astype(wide, copy=False).reshape(along)
    if bias is not None:
        y = y + bias.astype(wide, copy=False).reshape(along)
    return y.astype(x.dtype, copy=False)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


_LIGER_NORMS: dict[str, Call] = {
    "layer_norm": lambda ops, x, w, b: ops.LigerLayerNormFunction.apply(x, w, b, 1e-5),
    # The last argument keeps the backward pass from overwriting the gradient that it is given.
    "rms_norm": lambda ops, x, w: ops.LigerRMSNormFunction.apply(x, w, 1e-6, 0.0, "llama", False),
    "add_rms_norm": lambda ops, *args: ops.LigerFusedAddRMSNormFunction.apply(*args, 1e-6),
}
_LIGER_WIDEST = 65536


def norm(
    function: str,
    dtype: str,
    shape: Shape,
    layout: str = "dense",
    *,
    axis: int = -1,
    mixed: bool = False,
) -> Case:
    """Any of the four norms. If `mixed`, the parameters and the residual are float32."""
    adds, centres = function.startswith("add_"), function.endswith("layer_norm")
    others = "f32" if mixed else dtype

    def make(data: Data) -> Tensors:
        x = data.array(dtype, shape, layout)
        residual = [data.array(others, shape, layout)] if adds else []
        return [x, *residual, *(data.weight(others, x.shape[axis]) for _ in range(1 + centres))]

    last = _layer_norm if centres else _rms_norm

    def general(x: Tensor, *parameters: Tensor) -> Tensor:
        return last(x.movedim(axis, -1).to(parameters[0].dtype), *parameters).movedim(-1, axis)

    plain = axis == -1 and not mixed
    core = last if plain else general

    def torch_add_norm(x: Tensor, residual: Tensor, *parameters: Tensor) -> Tensors:
        total = x + residual
        normed = core(total, *parameters)
        return normed.to(x.dtype) if mixed else normed, total

    def array_add_norm(xp: Any, x: Any, residual: Any, *parameters: Any) -> Any:
        total = x + residual
        return _array_norm(xp, total, *parameters, axis=axis).astype(x.dtype, copy=False), total

    calls = _for_cupy_and_jax(array_add_norm if adds else partial(_array_norm, axis=axis))
    calls["ck"] = getattr(ck, function) if axis == -1 else partial(getattr(ck, function), axis=axis)
    if adds:
        calls["torch"] = torch_add_norm
    else:
        calls["torch"] = (lambda x, *rest: core(x, *rest).to(x.dtype)) if mixed else core
    if plain and function in _LIGER_NORMS and shape[-1] <= _LIGER_WIDEST:
        calls["liger"] = _LIGER_NORMS[function]
    detail = "with f32" if mixed else "" if axis == -1 else f"axis={axis}"
    return Case(function, dtype, shape, detail, make, calls, layout)


def embedding(dtype: str, shape: Shape, mode: str) -> Case:
    """BERT's embedding layer, on `shape` = (tokens, width) in sequences of up to 512."""
    tokens, width = shape
    length = min(tokens, 512)

    def make(data: Data) -> Tensors:
        tables = [data.array(dtype, (rows, width)) for rows in (30522, 512, 2)]
        batch = data.fit((tokens // length, length))
        words, kinds = (torch.randint(len(t), batch, device=data.device) for t in tables[::2])
        positions = torch.arange(batch[1], device=data.device) % len(tables[1])
        return [*tables, words, positions, kinds, *(data.weight(dtype, width) for _ in range(2))]

    def traffic(inputs: Tensors, results: Tensors) -> int:
        rows = sum(len(ids.unique()) for ids in inputs[3:6])
        return rows * inputs[0][0].nbytes + _bytes([*inputs[3:], *results])

    calls = {
        "ck": lambda a, b, c, i, j, k, weight, bias: ck.embedding_layer_norm(
            (a, b, c), (i, j, k), weight, bias, mode=mode
        ),
        "torch": lambda a, b, c, i, j, k, weight, bias: _layer_norm(
            F.embedding(i, a) + F.embedding(j, b) + F.embedding(k, c), weight, bias
        ),
    } | _for_cupy_and_jax(
        lambda xp, a, b, c, i, j, k, weight, bias: _array_norm(xp, a[i] + b[j] + c[k], weight, bias)
    )
    return Case("embedding_layer_norm", dtype, shape, mode, make, calls, traffic=traffic)


# Activations

# The formula that a CuPy user would put in an ElementwiseKernel, and the name in `jax.nn`.
ACTIVATIONS = {
    "relu": ("fmax(v, 0.0)", "relu"),
    "relu6": ("fmin(fmax(v, 0.0), 6.0)", "relu6"),
    "sigmoid": ("1.0 / (1.0 + exp(-v))", "sigmoid"),
    "silu": ("v / (1.0 + exp(-v))", "silu"),
    "hard_sigmoid": ("fmin(fmax(v + 3.0, 0.0), 6.0) / 6.0", "hard_sigmoid"),
    "hard_swish": ("v * fmin(fmax(v + 3.0, 0.0), 6.0) / 6.0", "hard_swish"),
    "mish": ("v * tanh(log1p(exp(v)))", "mish"),
    "selu": ("1.0507009873554805 * (v > 0.0 ? v : 1.6732632423543772 * expm1(v))", "selu"),
    "softsign": ("v / (1.0 + fabs(v))", "soft_sign"),
    "tanhshrink": ("v - tanh(v)", None),
    "log_sigmoid": ("fmin(v, 0.0) - log1p(exp(-fabs(v)))", "log_sigmoid"),
    "gelu": ("0.5 * v * (1.0 + erf(v * 0.7071067811865476))", "gelu"),
    "gelu tanh": (
        "0.5 * v * (1.0 + tanh(0.7978845608028654 * (v + 0.044715 * v * v * v)))",
        "gelu",
    ),
    "softplus": ("log1p(exp(v))", "softplus"),
    "leaky_relu": ("v > 0.0 ? v : 0.01 * v", "leaky_relu"),
    "elu": ("v > 0.0 ? v : expm1(v)", "elu"),
    "celu": ("v > 0.0 ? v : expm1(v)", "celu"),
    "hardshrink": ("fabs(v) > 0.5 ? v : 0.0", None),
    "softshrink": ("v - fmin(fmax(v, -0.5), 0.5)", None),
    "threshold": ("v > 0.5 ? v : 2.0", None),
    "hardtanh": ("fmin(fmax(v, -1.0), 1.0)", "hard_tanh"),
}
GATED = {"swiglu": "silu", "geglu": "gelu"}
_OPTIONS = {"gelu tanh": {"approximate": "tanh"}, "threshold": {"threshold": 0.5, "value": 2.0}}
# On a GPU, PyTorch multiplies even a float64 by a float32 sixth.
_REFERENCES: dict[str, Call] = {
    "hard_sigmoid": lambda x: F.relu6(x + 3) / 6,
    "hard_swish": lambda x: x * F.relu6(x + 3) / 6,
}


@cache
def _elementwise_kernel(cupy: Any, name: str, dtype: str, gated: bool) -> Call:
    formula = re.sub(r"\d+\.\d+", r"Real(\g<0>)", ACTIVATIONS[name][0])
    real = "double" if dtype == "f64" else "float"
    value = f"Real(up) * ({formula})" if gated else formula
    body = f"typedef {real} Real; Real v = x; y = T({value})"
    return cupy.ElementwiseKernel("T up, T x" if gated else "T x", "T y", body, "activation")


def _jax_activation(name: str, jax: Any, x: Any) -> Any:
    function = getattr(jax.nn, str(ACTIVATIONS[name][1]))
    return function(x, approximate=name != "gelu") if name.startswith("gelu") else function(x)


def _torch_activation(function: str) -> Call:
    name = function.replace("hard_", "hard").replace("log_", "log")
    return getattr(torch, name, None) or getattr(F, name)  # `torch.relu` costs less than `F.relu`.


def activation(name: str, dtype: str, shape: Shape, layout: str = "dense") -> Case:
    function, options = name.split()[0], _OPTIONS.get(name, {})
    calls: dict[str, Call] = {
        "ck": partial(getattr(ck, function), **options),
        "torch": partial(_torch_activation(function), **options),
        "cupy": lambda cupy, x: _elementwise_kernel(cupy, name, dtype, False)(x),
    }
    if ACTIVATIONS[name][1]:
        calls["jax"] = partial(_jax_activation, name)
    case = Case(name, dtype, shape, "", lambda d: [d.array(dtype, shape, layout)], calls, layout)
    return replace(case, reference=_REFERENCES.get(name))


def gated(function: str, dtype: str, shape: Shape, *, halves: bool = True) -> Case:
    """On the halves of one packed array, which are sliced before the timing, or on two arrays."""
    name = GATED[function]
    ours, theirs = getattr(ck, function), _torch_activation(name)

    def make(data: Data) -> Tensors:
        if halves:
            return data.array(dtype, (*shape[:-1], 2 * shape[-1])).chunk(2, -1)
        return [data.array(dtype, shape) for _ in range(2)]

    calls: dict[str, Call] = {
        "ck": lambda x, gate: ours(x, gate=gate),
        "torch": lambda x, gate: x * theirs(gate),
        "cupy": lambda cupy, x, gate: _elementwise_kernel(cupy, name, dtype, True)(x, gate),
        "jax": lambda jax, x, gate: x * _jax_activation(name, jax, gate),
    }
    if function == "swiglu" and shape[-1] <= _LIGER_WIDEST:  # Its GEGLU is the tanh form.
        calls["liger"] = lambda ops, x, gate: ops.LigerSiLUMulFunction.apply(gate, x)
    return Case(function, dtype, shape, "halves" if halves else "", make, calls)


# Padding

_TORCH_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def pad(mode: str, dtype: str, shape: Shape, margins: Shape, layout: str = "dense") -> Case:
    """Pads both ends of the last axes by `margins`. A last margin of 0 stands for channels."""
    widths = ((0, 0),) * (len(shape) - len(margins)) + tuple((n, n) for n in margins)
    flat = tuple(n for n in margins[::-1] for _ in range(2))
    axes = [(axis, n) for axis, (n, _) in enumerate(widths) if n]

    def by_index(x: Tensor) -> Tensor:
        for axis, n in axes:
            ends = torch.as_tensor(_sources(x.shape[axis], n, mode), device=x.device)
            before, after = x.index_select(axis, ends).chunk(2, axis)
            x = torch.cat([before, x, after], axis)
        return x

    def mirrored(x: Tensor) -> Tensor:
        for axis, n in axes:
            before, after = x.narrow(axis, 0, n), x.narrow(axis, -n, n)
            x = torch.cat([before.flip(axis), x, after.flip(axis)], axis)
        return x

    def in_torch() -> Call:
        if mode == "constant":
            return lambda x: F.pad(x, flat)
        if mode == "symmetric":
            return mirrored
        name = _TORCH_MODES[mode]
        if margins[-1] == 0:
            return lambda x: F.pad(x.movedim(-1, 1), flat[2:], name).movedim(1, -1)
        return lambda x: F.pad(x, flat, name)

    calls = {"ck": lambda x: ck.pad(x, widths, mode), "torch": in_torch()}
    calls |= _for_cupy_and_jax(lambda xp, x: xp.pad(x, widths, mode))
    detail = ",".join(f"{n}+{n}" for n in margins)
    case = Case(
        f"pad {mode}",
        dtype,
        shape,
        detail,
        lambda d: [d.array(dtype, shape, layout)],
        calls,
        layout,
    )
    return replace(case, exact=calls["torch"] if mode == "constant" else by_index)


def _sources(length: int, margin: int, mode: Any) -> Any:
    """The indices that NumPy's padding reads for both margins, without padding a long axis."""
    ends = np.unique(np.r_[0 : margin + 1, length - margin - 1 : length].clip(0, length - 1))
    padded = np.pad(ends, margin, mode)
    return np.r_[padded[:margin], padded[-margin:]]


# Searches and bitwise operations


def search(
    function: str,
    dtype: str,
    shape: Shape,
    density: float = 0.5,
    layout: str = "dense",
    *,
    axis: int | None = None,
) -> Case:
    """`argwhere`, `nonzero` or `count_nonzero`."""
    ours = getattr(ck, function)
    if function == "count_nonzero":
        calls = {"ck": lambda x: ours(x, axis), "torch": lambda x: torch.count_nonzero(x, axis)}
        calls |= _for_cupy_and_jax(lambda xp, x: xp.count_nonzero(x, axis))
        detail, unable = "" if axis is None else f"axis={axis}", ()
    else:
        theirs = torch.nonzero if function == "argwhere" else torch.where
        calls = {"ck": ours, "torch": theirs, "cupy": lambda cupy, x: getattr(cupy, function)(x)}
        detail, unable = f"{100 * density:g}%", ("compile",)  # The shape depends on the data.

    def make(data: Data) -> Tensors:
        return [data.array(dtype, shape, layout, density)]

    case = Case(function, dtype, shape, detail, make, calls, layout, exact=calls["torch"])
    return case.lacking(*unable)


def bitwise(
    function: str, dtype: str, shape: Shape, other: str | int = "", layout: str = "dense"
) -> Case:
    """`other` is a scalar, or how the second array differs: a layout, "row" or "column"."""
    ours = getattr(ck, function)
    theirs = getattr(torch, function if "bitwise" in function else f"bitwise_{function}")
    scalars = (other,) if isinstance(other, int) else ()

    def make(data: Data) -> Tensors:
        a = data.array(dtype, shape, layout)
        if isinstance(other, int):
            return [a]
        if other in ("row", "column"):
            return [a, data.array(dtype, shape[-1:] if other == "row" else (*shape[:-1], 1))]
        return [a, data.array(dtype, shape, other or layout)]

    calls = {
        "ck": lambda *arrays: ours(*arrays, *scalars),
        "torch": lambda *arrays: theirs(*arrays, *scalars),
    } | _for_cupy_and_jax(lambda xp, *arrays: getattr(xp, function)(*arrays, *scalars))
    detail = f"by {other}" if scalars else f"with {other}" if other else ""
    case = Case(function, dtype, shape, detail, make, calls, layout, exact=calls["torch"])
    return case if scalars or other in ("", "row", "column") else case.lacking("jax", "ck/jax")


# Fused chains


def _quantize(x: Tensor, dtype: torch.dtype) -> Tensors:
    x = x.float()
    largest = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max
    scale = x.abs().amax(-1, keepdim=True) / largest
    values = x / scale
    return (values if dtype.is_floating_point else values.round()).to(dtype), scale


# The operands (A: a whole array, r: a row), the chain for `ck.fuse`, and the same in PyTorch.
CHAINS: dict[str, tuple[str, Call, Call]] = {
    "bias+residual+layer_norm": (
        "ArArr",
        lambda x, shift, residual, w, b: ck.layer_norm(x + shift + residual, w, b),
        lambda x, shift, residual, w, b: _layer_norm(x + shift + residual, w, b),
    ),
    "layer_norm+scale+shift": (
        "Arr",
        lambda x, scale, shift: ck.layer_norm(x) * (1 + scale) + shift,
        lambda x, scale, shift: F.layer_norm(x, scale.shape) * (1 + scale) + shift,
    ),
    "gate+rms_norm": (
        "AAr",
        lambda x, gate, w: ck.rms_norm(x * ck.silu(gate), w),
        lambda x, gate, w: _rms_norm(x * F.silu(gate), w),
    ),
    "add+rms_norm+int8": (
        "AAr",
        lambda x, residual, w: (*ck.quantize_rows(ck.rms_norm(t := x + residual, w), "int8"), t),
        lambda x, residual, w: (*_quantize(_rms_norm(t := x + residual, w), torch.int8), t),
    ),
    "swiglu+float8": (
        "AA",
        lambda x, gate: ck.quantize_rows(ck.swiglu(x, gate=gate), "float8_e4m3fn"),
        lambda x, gate: _quantize(x * F.silu(gate), torch.float8_e4m3fn),
    ),
    "abs+greater+argwhere": (
        "A",
        lambda x: ck.argwhere(abs(x) > 2.5),
        lambda x: torch.nonzero(x.abs() > 2.5),
    ),
}


def fused(name: str, dtype: str, shape: Shape) -> Case:
    operands, ours, theirs = CHAINS[name]

    def make(data: Data) -> Tensors:
        return [
            data.array(dtype, shape) if kind == "A" else data.weight(dtype, shape[-1])
            for kind in operands
        ]

    return Case(name, dtype, shape, "", make, {"ck": ck.fuse(ours), "torch": theirs})


# Other ways to run a case, with tensors alone

_NOT_EAGER_TORCH = ("ck/cupy", "ck/jax", "cupy", "jax", "compile")


def trained(case: Case, *, with_forward: bool) -> Case:
    """The backward pass of a norm or an activation, with or without the forward pass."""
    outputs = 2 if case.function.startswith("add_") else 1

    def make(data: Data) -> Tensors:
        inputs = case.make(data)
        return [*inputs, *(data.array(case.dtype, inputs[0].shape) for _ in range(outputs))]

    def bind(call: Call, arguments: Sequence[Tensor]) -> Callable[[], Any]:
        leaves = [x.detach().requires_grad_() for x in arguments[:-outputs]]
        gradients = arguments[-outputs:]
        if with_forward:
            return lambda: torch.autograd.grad(call(*leaves), leaves, gradients)
        return partial(torch.autograd.grad, call(*leaves), leaves, gradients, retain_graph=True)

    def traffic(inputs: Tensors, results: Tensors) -> int | None:
        # An add-norm reads its sum in place of two inputs, which also share one gradient.
        shared = 2 * (outputs - 1) * inputs[0].nbytes
        return None if with_forward else _bytes([*inputs, *results]) - shared

    detail = f"{case.detail} {'forward+backward' if with_forward else 'backward'}".strip()
    changed = replace(case, detail=detail, make=make, bind=bind, traffic=traffic)
    return changed.lacking(*_NOT_EAGER_TORCH)


def replayed(case: Case, links: int) -> Case:
    """A CUDA graph of `links` calls, in which each call's results are the next one's inputs."""

    def chain(call: Call, arguments: Sequence[Tensor]) -> Any:
        for _ in range(links):
            results = call(*arguments)
            results = results if isinstance(results, tuple) else (results,)
            arguments = (*results, *arguments[len(results) :])
        return results

    def bind(call: Call, arguments: Sequence[Tensor]) -> Callable[[], Any]:
        if not arguments[0].is_cuda:
            return partial(chain, call, arguments)
        chain(call, arguments)  # Whatever is compiled or loaded on first use must not be captured.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = chain(call, arguments)
        return lambda: graph.replay() or results

    detail = f"{case.detail} chain of {links}".strip()
    changed = replace(case, detail=detail, bind=bind, traffic=lambda inputs, results: None)
    return changed.lacking(*_NOT_EAGER_TORCH, "liger")

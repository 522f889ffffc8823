"""Tensors that act through PyTorch's dispatcher, such as the fakes of torch.compile.

A call on them becomes a custom operator. It takes the tensors, and a key that stands for the rest.
The detour for gradients comes first, so both their passes arrive here as plain calls.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.fx.experimental.symbolic_shapes import guard_scalar

from cukern import _dtypes
from cukern._arguments import sorted_axes
from cukern._arrays import describe as describe_scalar
from cukern._arrays import spec_of
from cukern._arrays.library import Detour
from cukern._arrays.torch import TORCH
from cukern._detours.families import ANY_TARGET, Family, family_of
from cukern._dispatch import call
from cukern._dynamo import OPAQUE
from cukern._layout import Ints
from cukern._plan import OPERATIONS, Array, Call, Counted, Operation, Options, Plan
from cukern._skeletons.operands import result_specs

_UNKNOWN_SIZE = 1 << 16  # Stands for a size that depends on data.


def describe(tensor: Tensor) -> tuple[Hashable, int]:
    wants_gradient = tensor.requires_grad and torch.is_grad_enabled()
    return Detour.GRADIENT if wants_gradient else Detour.OPERATOR, 0


# ---- Through Dynamo, whose graphs hold only tensors and plain data


_PLAIN = (Tensor, type(None), int, float, complex, str, torch.dtype, type)
_NOT_PLAIN = (
    "cukern's operators take tensors and Python numbers, and no NumPy value, fused function or "
    "combine=; call those outside the compiled function"
)


def trace_opaque(name: str, args: Any, kwargs: Any) -> Any:
    """Dynamo traces this, and records the call that it ends in."""
    return _run_opaque(name, _pack(args), _pack(kwargs))


def _pack(value: Any) -> Any:
    """`value` as nested (tag, content) pairs."""
    if isinstance(value, Operation):
        return "operation", id(value)
    if isinstance(value, _dtypes.DType):
        return "dtype", value.name
    if isinstance(value, dict):
        return "dict", _pack(list(value.items()))
    if isinstance(value, tuple | list):
        return "tuple", [_pack(item) for item in value]
    if not isinstance(value, _PLAIN):
        torch._dynamo.graph_break(msg=_NOT_PLAIN)
    return "plain", value


def _unpack(tag: str, content: Any) -> Any:
    match tag:
        case "operation":
            return OPERATIONS[_unpack("plain", content)]
        case "dtype":
            return _dtypes.BY_NAME[content]
        case "dict":
            return dict(_unpack(*content))
        case "tuple":
            return tuple([_unpack(*item) for item in content])
    return guard_scalar(content) if isinstance(content, SymBool | SymInt | SymFloat) else content


@torch.compiler.allow_in_graph
def _run_opaque(name: str, args: Any, kwargs: Any) -> Any:
    return OPAQUE[name](*_unpack(*args), **_unpack(*kwargs))


# After a graph break they run as they are, which Dynamo would otherwise trace frame by frame.
for _function in OPAQUE.values():
    set_code_exec_strategy(
        _function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    )


# ---- The operators


class _Keyed(NamedTuple):
    operation: Operation
    operands: tuple[Any, ...]  # With `...` in place of each tensor.
    options: Options

    def filled(self, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        rest = iter(tensors)
        return tuple([next(rest) if operand is ... else operand for operand in self.operands])


_KEYS: dict[str, _Keyed] = {}


def key_of(operation: Operation, operands: Sequence[Any], options: Options) -> str:
    """It is the same in every process, so that PyTorch's caches of compiled graphs work."""
    others = tuple([... if isinstance(operand, Tensor) else operand for operand in operands])
    key = f"{operation.name}{others}{options}".replace("Ellipsis", "...")
    while _KEYS.setdefault(key, _Keyed(operation, others, options)).operation is not operation:
        key += "+"
    return key


def forward(
    operation: Operation, operands: Sequence[Any], outs: Sequence[Array], options: Options
) -> Any:
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    plan = _plan(operation, operands, options)
    operator = torch.ops.cukern.call_and_wait if plan.wait else torch.ops.cukern.call
    results = operator(key_of(operation, operands, options), tensors)
    if outs:
        wanted = [(result.dtype, result.shape) for result in plan.results]
        result_specs([_spec(out, "out") for out in outs], wanted, ())
        results = [out.copy_(result) for out, result in zip(outs, results)]
    return results[0] if len(results) == 1 else tuple(results)


def _run(key: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    keyed = _KEYS[key]
    results = call(keyed.operation, keyed.filled(tensors), None, keyed.options)
    return list(results) if isinstance(results, tuple) else [results]


def _run_fake(key: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    keyed = _KEYS[key]
    plan = _plan(keyed.operation, keyed.filled(tensors), keyed.options)
    shapes = [_symbolic_shape(keyed, tensors, result.shape) for result in plan.results]
    if isinstance(plan.wait, Counted):
        count = torch.library.get_ctx().new_dynamic_size()
        shapes[: plan.wait.results] = [(count, *s[1:]) for s in shapes[: plan.wait.results]]
    return [
        torch.empty_permuted(
            shape,
            sorted(range(len(shape)), key=result.strides.__getitem__, reverse=True),
            dtype=getattr(torch, result.dtype.name),
            device=tensors[0].device,
        )
        for shape, result in zip(shapes, plan.results)
    ]


def _run_with_autograd(name: str, key: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """A graph that has only the forward pass, as one of torch.export does, may yet be trained."""
    if torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors]):
        return _run(key, tensors)
    with torch._C._AutoDispatchBelowAutograd():
        return getattr(torch.ops.cukern, name).default(key, tensors)


for _name, _tags in (("call", ()), ("call_and_wait", (torch.Tag.cudagraph_unsafe,))):
    torch.library.define(
        f"cukern::{_name}",
        "(str key, Tensor[] tensors) -> Tensor[]",
        tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides, *_tags),
    )
    torch.library.impl(f"cukern::{_name}", "default", _run)
    torch.library.impl(f"cukern::{_name}", "Autograd", partial(_run_with_autograd, _name))
    torch.library.register_fake(f"cukern::{_name}", _run_fake)


# ---- Results' shapes. Plans take plain integers, so they are made for the sizes of the first call.


def _example(size: Any) -> int:
    example = size.node.hint if isinstance(size, SymInt) else size
    return _UNKNOWN_SIZE if example is None else int(example)


def _spec(operand: Any, name: str) -> Any:
    if isinstance(operand, Tensor):
        shape, strides = (
            tuple(map(_example, sizes)) for sizes in (operand.shape, operand.stride())
        )
        return spec_of((TORCH, None, operand.dtype, shape, strides, 0), name)
    signature, _ = describe_scalar(operand)
    if not isinstance(signature, type):
        raise TypeError(f"{name} has type {type(operand).__name__}; expected a tensor or a number")
    return spec_of(signature, name)


def _plan(operation: Operation, operands: Sequence[Any], options: Options) -> Plan:
    specs = tuple(map(_spec, operands, operation.operands))
    return operation.plan(Call(operation, specs, (), options, ANY_TARGET))


def _symbolic_shape(keyed: _Keyed, tensors: Sequence[Tensor], planned: Ints) -> Sequence[Any]:
    """A result's shape in terms of the operands' sizes."""
    family, first = family_of(keyed.operation), tensors[0].shape
    if keyed.operation.name in ("pad", "pad_backward"):
        return [size + (extent - _example(size)) for size, extent in zip(first, planned)]
    if family is Family.SEARCH:
        return planned
    if family is Family.EMBEDDING:
        named = zip(keyed.operation.operands, keyed.filled(tensors))
        ids = [operand.shape for argument, operand in named if argument.startswith("indices")]
        return *torch.broadcast_shapes(*ids), first[1]
    if family is Family.COUNT and len(planned) < len(first):
        axis: Any = keyed.options[0]
        counted = range(len(first)) if axis is None else sorted_axes(axis, len(first))
        return [size for i, size in enumerate(first) if i not in counted]
    is_norm = "weight" in keyed.operation.operands  # Or the backward pass of one.
    whole = first if is_norm else torch.broadcast_shapes(*[t.shape for t in tensors])
    if len(planned) < len(whole):  # The gradient of a norm's parameter.
        return tensors[-1].shape
    return [1 if extent == 1 else size for size, extent in zip(whole, planned)]

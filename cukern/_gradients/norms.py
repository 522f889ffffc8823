"""The gradients of the norms.

Rows that a block can hold, and that lie along memory, take the one-pass kernel. For the others the
row skeleton gives the input's gradient, and PyTorch sums the parameters'.
"""

from functools import cache, lru_cache
from math import prod
from typing import Any

import torch
from torch.autograd import Function

from cukern import _dtypes
from cukern._arguments import Axis, sorted_axes
from cukern._dispatch import call
from cukern._dtypes import FLOAT32, FLOAT64, DType
from cukern._gradients import is_unallocated
from cukern._layout import Ints
from cukern._normalise import express_norm, parameter_views
from cukern._plan import Array, ArraySpec, Call, Operation, Options, Plan
from cukern._program.expression import Apply, Statistic, Value, apply, convert, parameter
from cukern._program.kernel import cuda_bool
from cukern._program.program import program_of
from cukern._skeletons.norm_backward import INPUTS, plan_norm_backward, widest_row
from cukern._skeletons.operands import array_operand
from cukern._skeletons.row import plan_rows

_HEADER = "ops/norm_gradients.cuh"
# `carried` is the gradient that reaches the sum of an add-norm from its other uses.
_OPERANDS = (*INPUTS, "eps", "weight_offset")


def _real(x: DType, gradient: DType) -> DType:
    return FLOAT64 if FLOAT64 in (x, gradient) else FLOAT32


def _views(call: Call, axis: Axis) -> tuple[Ints, dict[int, ArraySpec]]:
    """The normalised axes, and by slot each array as one that broadcasts to x."""
    shape = array_operand(call, 0).shape
    axes = sorted_axes(axis, len(shape))
    views = {i: spec for i, spec in enumerate(call.operands[:3]) if isinstance(spec, ArraySpec)}
    return axes, views | parameter_views(call, shape, axes, "x")


def _plan_one_pass(call: Call) -> Plan:
    centred, axis, copy_dtype, needs_weight, needs_bias = call.options
    axes, views = _views(call, axis)
    inputs = {INPUTS[slot]: view for slot, view in views.items()}
    wanted = {"dx": inputs["x"].dtype}
    if copy_dtype:
        wanted["copy"] = copy_dtype
    if needs_weight:
        wanted["dweight"] = inputs["weight"].dtype
    if needs_bias:
        wanted["dbias"] = inputs["bias"].dtype
    real = _real(inputs["x"].dtype, inputs["gradient"].dtype)
    return plan_norm_backward(centred, real, axes, inputs, wanted, call.target)


def _express_by_rows(x: Value, gradient: Value, carried: Value | None, *rest: Any) -> list[Value]:
    """The gradient of x, and if wanted the terms that add up to the weight's."""
    weight, _bias, eps, weight_offset, centred, _axis, needs_weight = rest
    real = _real(x.dtype, gradient.dtype)
    normalised = express_norm(centred, x, None, None, eps, weight_offset, dtype=real)
    scaled = gradient = convert(gradient, real)
    if weight is not None:
        offset = parameter(weight_offset, "weight_offset", real)
        scale = apply("arithmetic", "add", convert(weight, real), offset)
        scaled = apply("arithmetic", "multiply", gradient, scale)
    term = apply("norm_gradients", "gradient_term", scaled, normalised)
    kind = f"Projections<{real.cuda}, {cuda_bool(centred)}>"
    means = Statistic(real, _HEADER, kind, 3 * real.itemsize, passes=1, args=(term,))
    dx: Value = Apply(real, _HEADER, "norm_gradient", args=(normalised.args[0], means, term))
    if carried is not None:
        dx = apply("arithmetic", "add", dx, convert(carried, real))
    terms = [apply("arithmetic", "multiply", gradient, normalised)] if needs_weight else []
    return [convert(dx, x.dtype), *terms]


def _plan_by_rows(call: Call) -> Plan:
    axes, views = _views(call, call.options[1])
    program = program_of(call)
    views = {slot: views[slot] for slot in program.arrays}
    return plan_rows(call, program, views[0].shape, axes, views)


_ONE_PASS = Operation("norm_backward", _OPERANDS, _plan_one_pass)
_BY_ROWS = Operation("norm_rows_backward", _OPERANDS, _plan_by_rows, _express_by_rows)

_ALWAYS_HELD = widest_row(FLOAT64.itemsize)
_axes = lru_cache(maxsize=256)(sorted_axes)
_widest = cache(widest_row)


def _takes_one_pass(x: Array, gradient: Array, axis: Axis) -> bool:
    shape, axes = x.shape, _axes(axis, x.ndim)
    fits = prod([shape[a] for a in axes]) <= _widest(max(x.itemsize, gradient.itemsize))
    return fits and (x.ndim - 1 in axes or any([x.stride(a) == 1 for a in axes]))


def norm_gradients(operands: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[Any, ...]:
    """The gradient of x, the same as a `copy_dtype`, and those of the weight and the bias.

    `operands` are those that `_OPERANDS` names, and `options` those of `_plan_one_pass`.
    """
    centred, axis, copy_dtype, needs_weight, needs_bias = options
    x, gradient = operands[0], operands[1]
    if (axis == -1 and x.shape[-1] <= _ALWAYS_HELD) or _takes_one_pass(x, gradient, axis):
        results = call(_ONE_PASS, operands, None, options)
        if type(results) is not tuple:
            return results, results, None, None
        dweight = results[-1 - needs_bias] if needs_weight else None
        return results[0], results[bool(copy_dtype)], dweight, results[-1] if needs_bias else None

    others = [a for a in range(x.ndim) if a not in _axes(axis, x.ndim)]

    def summed(terms: Array, like: Array) -> Array:
        dtype = torch.promote_types(terms.dtype, like.dtype)  # 16-bit sums round only once.
        return terms.sum(others, dtype=dtype) if others else terms

    results = call(_BY_ROWS, operands, None, (centred, axis, needs_weight))
    dx, dweight = (results[0], summed(results[1], operands[3])) if needs_weight else (results, None)
    return dx, dx, dweight, summed(gradient, operands[4]) if needs_bias else None


class Norm(Function):
    @staticmethod
    def forward(ctx: Any, how: tuple[Operation, Options], *operands: Any) -> Array:
        operation, options = how
        result = call(operation, operands, None, options)
        x, weight, bias, eps, weight_offset = operands
        ctx.kept = "layer" in operation.name, options[0], eps, weight_offset
        ctx.save_for_backward(x, weight, bias)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Array) -> tuple[Array | None, ...]:
        if is_unallocated(gradient):
            return (None,) * 6
        centred, axis, eps, weight_offset = ctx.kept
        x, weight, bias = ctx.saved_tensors
        _, needs_x, needs_weight, needs_bias, _, _ = ctx.needs_input_grad
        if not needs_x and not x.is_floating_point():
            x = x.to(torch.float64 if x.itemsize > 2 else torch.float32)
        dx, _, dweight, dbias = norm_gradients(
            (x, gradient, None, weight, bias, eps, weight_offset),
            (centred, axis, None, needs_weight, needs_bias),
        )
        return None, dx if needs_x else None, dweight, dbias, None, None


class AddNorm(Function):
    @staticmethod
    def forward(ctx: Any, how: tuple[Operation, Options], *operands: Any) -> tuple[Array, Array]:
        operation, options = how
        results = call(operation, operands, None, options)
        x, _, weight, bias, eps, weight_offset = operands
        ctx.kept = "layer" in operation.name, options[0], eps, weight_offset, x.dtype
        ctx.save_for_backward(results[1], weight, bias)  # The sum stands for both its addends.
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, gradient: Array, carried: Array) -> tuple[Array | None, ...]:
        _, needs_x, needs_residual, needs_weight, needs_bias, _, _ = ctx.needs_input_grad
        if carried is not None and is_unallocated(carried):
            carried = None
        dtotal, dx, dweight, dbias = carried, carried, None, None
        if gradient is not None and not is_unallocated(gradient):
            centred, axis, eps, weight_offset, x_dtype = ctx.kept
            total, weight, bias = ctx.saved_tensors
            is_narrower = needs_x and x_dtype is not total.dtype
            copy_dtype = _dtypes.parse(x_dtype, "x", _dtypes.FLOATS) if is_narrower else None
            dtotal, dx, dweight, dbias = norm_gradients(
                (total, gradient, carried, weight, bias, eps, weight_offset),
                (centred, axis, copy_dtype, needs_weight, needs_bias),
            )
        dx, dresidual = dx if needs_x else None, dtotal if needs_residual else None
        return None, dx, dresidual, dweight, dbias, None, None

"""The gradients of the norms.

Rows that a block can hold, and that lie along memory, take the one-pass kernel. For the others the
row skeleton gives the input's gradient, and PyTorch sums the parameters'.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any

import torch

from cukern import _dtypes
from cukern._arguments import Axis, sorted_axes
from cukern._dispatch import call
from cukern._dtypes import FLOAT32, FLOAT64, DType
from cukern._gradients.rule import Pass, Rule
from cukern._layout import Ints
from cukern._normalise import express_norm, parameter_views
from cukern._plan import Array, ArraySpec, Call, Operation, Plan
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
        wanted["copy"] = _dtypes.parse(copy_dtype, "dtype", _dtypes.FLOATS)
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

_axes = lru_cache(maxsize=256)(sorted_axes)
_widest = lru_cache(maxsize=None)(widest_row)


def norm_gradients(
    centred: bool,
    axis: Axis,
    x: Array,
    gradient: Array,
    parameters: Sequence[Any],
    needs: Sequence[bool],
    carried: Array | None = None,
    copy_dtype: Any = None,
) -> tuple[Array, Array, Array | None, Array | None]:
    """The gradient of x, the same as a `copy_dtype`, and those of the weight and the bias.

    `parameters` are the weight, the bias, eps and weight_offset; `needs` is for the first two.
    """
    needs_weight, needs_bias = needs[0], needs[1]
    operands = (x, gradient, carried, *parameters)
    shape, axes = x.shape, _axes(axis, x.ndim)
    fits = prod([shape[a] for a in axes]) <= _widest(max(x.itemsize, gradient.itemsize))
    if fits and (x.ndim - 1 in axes or any([x.stride(a) == 1 for a in axes])):
        results = call(
            _ONE_PASS, operands, None, (centred, axis, copy_dtype, needs_weight, needs_bias)
        )
        dx, *rest = results if isinstance(results, tuple) else (results,)
        dbias = rest.pop() if needs_bias else None
        dweight = rest.pop() if needs_weight else None
        return dx, rest.pop() if copy_dtype else dx, dweight, dbias

    def summed(terms: Array) -> Array:
        real = torch.promote_types(terms.dtype, torch.float32)
        others = [a + 1 for a in range(x.ndim) if a not in axes]
        return terms[None].sum([0, *others], dtype=real)  # An empty list would mean all axes.

    results = call(_BY_ROWS, operands, None, (centred, axis, needs_weight))
    dx, terms = results if needs_weight else (results, None)
    return dx, dx, summed(terms) if needs_weight else None, summed(gradient) if needs_bias else None


def _backward(centred: bool, forward: Pass, gradient: Array) -> Sequence[Array | None]:
    _, (axis, _), (x, *parameters), needs = forward
    if not x.is_floating_point():
        x = x.to(torch.float64 if x.itemsize > 2 else torch.float32)
    dx, _, dweight, dbias = norm_gradients(centred, axis, x, gradient, parameters, needs[1:])
    return dx if needs[0] else None, dweight, dbias, None, None


def _keep_sum(operands: Sequence[Any], results: Sequence[Array]) -> Sequence[Any]:
    """The sum stands for both its addends."""
    return results[1], operands[0].dtype, *operands[2:]


def _backward_add(
    centred: bool, forward: Pass, gradient: Array | None, carried: Array | None
) -> Sequence[Array | None]:
    _, (axis, _), (total, x_dtype, *parameters), needs = forward
    dtotal, dx, dweight, dbias = carried, carried, None, None
    if gradient is not None:
        copy_dtype = x_dtype if needs[0] and x_dtype != total.dtype else None
        dtotal, dx, dweight, dbias = norm_gradients(
            centred, axis, total, gradient, parameters, needs[2:], carried, copy_dtype
        )
    return dx if needs[0] else None, dtotal if needs[1] else None, dweight, dbias, None, None


RULES = {
    "layer_norm": Rule(partial(_backward, True)),
    "rms_norm": Rule(partial(_backward, False)),
    "add_layer_norm": Rule(partial(_backward_add, True), _keep_sum),
    "add_rms_norm": Rule(partial(_backward_add, False), _keep_sum),
}

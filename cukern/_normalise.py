"""What the norms and the embeddings share: the expression of a norm, and its parameters' shapes."""

from cukern._arguments import sorted_axes
from cukern._dtypes import FLOAT32, FLOAT64, FLOATS, DType, spell
from cukern._layout import Ints, broadcast_shapes
from cukern._plan import ArraySpec, Call, Plan
from cukern._program.expression import (
    Apply,
    Statistic,
    Value,
    apply,
    check,
    convert,
    parameter,
    require,
)
from cukern._program.kernel import cuda_bool
from cukern._program.program import program_of
from cukern._skeletons.operands import array_operand
from cukern._skeletons.row import plan_rows

_HEADER = "ops/norms.cuh"


def express_norm(
    centred: bool,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    eps: Value,
    weight_offset: Value,
    *,
    dtype: DType,
) -> Value:
    """`normalised * (weight + weight_offset) + bias` of a float `x`, as a `dtype`."""
    compute = FLOAT64 if FLOAT64 in (x.dtype, dtype) else FLOAT32
    eps = parameter(eps, "eps", compute)
    weight_offset = parameter(weight_offset, "weight_offset", compute)
    kind = f"Moments<{compute.cuda}, {cuda_bool(centred)}, {dtype.cuda}>"
    moments = Statistic(compute, _HEADER, kind, 5 * compute.itemsize, passes=2, args=(x, eps))
    checks = (check([eps], lambda eps: eps >= 0, "0 or more"),)
    result: Value = Apply(
        compute, _HEADER, "normalise", checks, args=(moments, convert(x, compute))
    )

    factors: list[Value] = []
    if weight is not None:
        require(weight, FLOATS, spell(FLOATS), "weight")
        factors.append(apply("arithmetic", "add", convert(weight, compute), weight_offset))
    if bias is not None:
        require(bias, FLOATS, spell(FLOATS), "bias")
        factors.append(convert(bias, compute))
    if factors:
        function = "multiply" if bias is None else "add" if weight is None else "multiply_add"
        result = apply("arithmetic", function, result, *factors)
    return convert(result, dtype)


def parameter_views(call: Call, shape: Ints, axes: Ints, whose: str) -> dict[int, ArraySpec]:
    """The call's `weight` and `bias`, by slot, as arrays that lie along `axes` of `shape`."""
    expected = tuple([shape[axis] for axis in axes])
    views = {}
    for name in ("weight", "bias"):
        slot = call.operation.operands.index(name)
        if call.operands[slot] is None:
            continue
        spec = array_operand(call, slot)
        check_parameter_shape(name, spec.shape, expected, axes, whose)
        extents, strides = [1] * len(shape), [0] * len(shape)
        for axis, extent, step in zip(axes, spec.shape, spec.strides):
            extents[axis], strides[axis] = extent, step
        views[slot] = ArraySpec(spec.dtype, tuple(extents), tuple(strides), spec.misalignment)
    return views


def check_parameter_shape(name: str, shape: Ints, expected: Ints, axes: Ints, whose: str) -> None:
    if shape != expected:
        sizes = f"axes {axes} of {whose} have sizes {expected}"
        if len(axes) == 1:
            sizes = f"axis {axes[0]} of {whose} has {expected[0]} elements"
        raise ValueError(f"{name} has shape {shape}, but {sizes}; expected {expected}")


def plan_norm(call: Call) -> Plan:
    """The plan of a norm of `x`, or of `x + residual`."""
    x = array_operand(call, 0)
    program = program_of(call)
    axes = sorted_axes(call.options[0], len(x.shape))
    views = {0: x}
    if call.operation.operands[1] == "residual" and isinstance(call.operands[1], ArraySpec):
        views[1] = residual = call.operands[1]
        if broadcast_shapes([x.shape, residual.shape]) != x.shape:
            raise ValueError(
                f"residual has shape {residual.shape}; expected one that broadcasts to the shape "
                f"of x, {x.shape}"
            )
    views |= parameter_views(call, x.shape, axes, "x")
    return plan_rows(call, program, x.shape, axes, views)

"""The gradients of the activations. ops/activation_gradients.cuh has the derivatives."""

from functools import cache
from typing import Any

from torch import Tensor
from torch.autograd import Function

from cukern._dispatch import call
from cukern._gradients import is_unallocated
from cukern._plan import Array, Operation, Options
from cukern._program.expression import Apply, Value, apply, convert
from cukern._skeletons.map import plan_elementwise


def _chain(gradient: Value, activation: Value) -> Value:
    """`gradient` times the derivative of `f<T>(x, ...)`, which is `f_gradient<T>(g, x, ...)`."""
    assert isinstance(activation, Apply)
    function = activation.function.replace("<", "_gradient<", 1)
    args = (gradient, *activation.args)
    return Apply(activation.dtype, "ops/activation_gradients.cuh", function, args=args)


@cache
def _backward_of(forward: Operation) -> Operation:
    def express(gradient: Value, *arguments: Any) -> Any:
        assert forward.express is not None
        result = forward.express(*arguments)
        gradient = convert(gradient, result.dtype)
        if "gate" not in forward.operands:
            return _chain(gradient, result)
        x, activation = result.args
        return (
            apply("arithmetic", "multiply", gradient, activation),
            _chain(apply("arithmetic", "multiply", gradient, x), activation),
        )

    operands = ("gradient", *forward.operands)
    return Operation(f"{forward.name}_backward", operands, plan_elementwise, express)


class Activation(Function):
    @staticmethod
    def forward(ctx: Any, how: tuple[Operation, Options], *operands: Any) -> Array:
        operation, options = how
        ctx.kept = operation, options, operands[1:]
        ctx.save_for_backward(operands[0])
        return call(operation, operands, None, options)

    @staticmethod
    def backward(ctx: Any, gradient: Array) -> tuple[Array | None, ...]:
        if is_unallocated(gradient):
            return None, None, None, None
        operation, options, numbers = ctx.kept
        operands = (gradient, ctx.saved_tensors[0], *numbers)
        return None, call(_backward_of(operation), operands, None, options), None, None


class GatedActivation(Function):
    @staticmethod
    def forward(ctx: Any, how: tuple[Operation, Options], x: Any, gate: Any) -> Array:
        operation, options = how
        saved_x = x if isinstance(x, Tensor) else None  # One of the two may be a number.
        saved_gate = gate if isinstance(gate, Tensor) else None
        ctx.kept = operation, options, x if saved_x is None else gate if saved_gate is None else 0
        ctx.save_for_backward(saved_x, saved_gate)
        return call(operation, (x, gate), None, options)

    @staticmethod
    def backward(ctx: Any, gradient: Array) -> tuple[Array | None, ...]:
        if is_unallocated(gradient):
            return None, None, None
        operation, options, number = ctx.kept
        x, gate = ctx.saved_tensors
        operands = (gradient, number if x is None else x, number if gate is None else gate)
        dx, dgate = call(_backward_of(operation), operands, None, options)
        return None, None if x is None else dx, None if gate is None else dgate

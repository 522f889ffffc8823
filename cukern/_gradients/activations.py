"""The gradients of the activations. ops/activation_gradients.cuh has the derivatives."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from cukern._dispatch import call
from cukern._gradients.rule import Pass, Rule
from cukern._plan import Array, Operation
from cukern._program.expression import Apply, Value, apply, convert
from cukern._skeletons.map import plan_elementwise

_PLAIN = (
    *("relu", "relu6", "leaky_relu", "threshold", "hardtanh", "hardshrink", "softshrink"),
    *("hard_sigmoid", "hard_swish", "softsign", "sigmoid", "silu", "softplus", "log_sigmoid"),
    *("mish", "elu", "celu", "selu", "tanhshrink", "gelu"),
)
_GATED = ("swiglu", "geglu")


def _chain(gradient: Value, activation: Value) -> Value:
    """`gradient` times the derivative of `f<T>(x, ...)`, which is `f_gradient<T>(g, x, ...)`."""
    assert isinstance(activation, Apply)
    function = activation.function.replace("<", "_gradient<", 1)
    args = (gradient, *activation.args)
    return Apply(activation.dtype, "ops/activation_gradients.cuh", function, args=args)


@cache
def _backward_operation(forward: Operation) -> Operation:
    def express(gradient: Value, *arguments: Any) -> Any:
        assert forward.express is not None
        result = forward.express(*arguments)
        gradient = convert(gradient, result.dtype)
        if forward.name not in _GATED:
            return _chain(gradient, result)
        x, activation = result.args
        return (
            apply("arithmetic", "multiply", gradient, activation),
            _chain(apply("arithmetic", "multiply", gradient, x), activation),
        )

    operands = ("gradient", *forward.operands)
    return Operation(f"{forward.name}_backward", operands, plan_elementwise, express)


def _backward(forward: Pass, gradient: Array) -> Sequence[Array | None]:
    operation, options, operands, needs = forward
    results = call(_backward_operation(operation), (gradient, *operands), None, options)
    if isinstance(results, tuple):
        return [result if needed else None for result, needed in zip(results, needs)]
    return results, *[None] * (len(operands) - 1)


RULES = dict.fromkeys(_PLAIN + _GATED, Rule(_backward))

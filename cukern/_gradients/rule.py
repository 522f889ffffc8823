"""What autograd needs to know of an operation."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cukern._plan import Array, Operation, Options


class Pass(NamedTuple):
    """A forward call, as its backward pass sees it."""

    operation: Operation
    options: Options
    kept: Sequence[Any]
    needs: Sequence[bool]  # For each operand, whether its gradient is wanted.


class Rule(NamedTuple):
    """`backward(forward_pass, *gradients)` gives each operand's gradient, or None.

    Autograd itself casts a gradient to its operand's dtype, and sums it over broadcast axes. Of
    several results' gradients, those that are zero may be None.
    """

    backward: Callable[..., Sequence[Array | None]]
    # What `backward` needs, of the operands and the results.
    keep: Callable[[Sequence[Any], Any], Sequence[Any]] = lambda operands, results: operands

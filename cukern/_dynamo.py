"""Marks for torch.compile that cost other calls nothing, and need no import of PyTorch.

Dynamo, its front end, traces bytecode. Where a function has the undocumented attribute
`_torchdynamo_inline`, it traces that instead. The stand-ins here have it run the function on fake
tensors, which takes `call` to _detours/operator.py.
"""

from collections.abc import Callable
from typing import Any

OPAQUE: dict[str, Callable[..., Any]] = {}


def opaque[Function: Callable[..., Any]](function: Function) -> Function:
    """Keeps Dynamo out of `function`, which is recorded as the operators that it calls.

    An argument that is not a tensor, an operation or plain data breaks the graph instead. Mark
    only private functions: `functools.wraps` copies the mark, and would hide a user's wrapper.
    """
    name = f"{function.__module__}.{function.__qualname__}"

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        from cukern._detours.operator import trace_opaque

        return trace_opaque(name, args, kwargs)

    OPAQUE[name] = function
    function._torchdynamo_inline = stand_in  # type: ignore[attr-defined]
    return function


def constant(function: Callable[[Any], str]) -> Callable[[Any], str]:
    """`torch.compiler.assume_constant_result` for a cached function, of which Dynamo would warn."""

    def called(argument: Any) -> str:
        return function(argument)

    called._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return called

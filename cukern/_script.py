"""Writes the straight-line Python of a warm call, to which every loop or frame is a few percent.

The text holds only names of our own making. Values are bound to it as a closure's, so one compiled
text serves every shape.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

Hold = Callable[[Any], str]


class Script:
    """A function that is being written."""

    def __init__(self, *parameters: str) -> None:
        self._lines = [f"def written({', '.join(parameters)}):"]
        self._held: list[Any] = []
        self.add = self._lines.append

    def hold(self, value: Any) -> str:
        """The name by which the lines can use `value`."""
        self._held.append(value)
        return f"held{len(self._held)}"

    def function(self) -> Callable[..., Any]:
        return _maker("\n        ".join(self._lines), len(self._held))(*self._held)


@lru_cache(maxsize=1024)
def _maker(text: str, count: int) -> Callable[..., Callable[..., Any]]:
    names = ", ".join(f"held{number + 1}" for number in range(count))
    scope: dict[str, Any] = {}
    exec(compile(f"def make({names}):\n    {text}\n    return written", "<cukern>", "exec"), scope)
    return scope["make"]


def listed(names: list[str]) -> str:
    """The text of a tuple."""
    return f"({', '.join(names)},)"

"""Writes the straight-line Python of a warm call, to which every loop or frame is a few percent.

The text holds only names of our own making. Values are bound to it as a closure's, so one compiled
text serves every shape.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

Hold = Callable[[Any], str]


class Script:
    """The body of a function."""

    def __init__(self, ending: "Script | None" = None) -> None:
        """The lines that are added will run before those of `ending`."""
        self._lines: list[str] = []
        self._ending: list[str] = [*ending._lines, *ending._ending] if ending else []
        self._held: list[Any] = [*ending._held] if ending else []

    def add(self, *lines: str) -> None:
        self._lines += lines

    def hold(self, value: Any) -> str:
        """The name by which the lines can use `value`."""
        self._held.append(value)
        return f"held{len(self._held)}"

    def function(self, *parameters: str) -> Callable[..., Any]:
        return _maker(parameters, len(self._held), *self._lines, *self._ending)(*self._held)


@lru_cache(maxsize=1024)
def _maker(parameters: tuple[str, ...], count: int, *lines: str) -> Any:
    held = [f"held{number + 1}" for number in range(count)]
    text = [
        f"def make({', '.join(held)}):",
        f"    def written({', '.join(parameters)}):",
        *(f"        {line}" for line in lines),
        "    return written",
    ]
    scope: dict[str, Any] = {}
    exec(compile("\n".join(text), "<cukern>", "exec"), scope)
    return scope["make"]


def listed(names: Iterable[str]) -> str:
    """The text of a tuple."""
    return f"({', '.join(names)},)"

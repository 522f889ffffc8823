"""Compiles and launches kernels, on a GPU or on the CPU simulator. It knows no operation."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from cukern._plan import Launch, Target

Launcher = Callable[[int, Sequence[Any]], None]  # Takes a stream and the slots.


class Mailbox(Protocol):
    """Host memory to which a kernel posts one int64 that is not negative."""

    address: int

    def wait(self, stream: int) -> int:
        """The number, as soon as it is posted. That ends the mailbox's use."""


class Device(Protocol):
    target: Target

    def launcher(self, launch: Launch) -> Launcher: ...

    def mailbox(self) -> Mailbox: ...

    def is_capturing(self, stream: int) -> bool: ...

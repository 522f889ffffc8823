"""Compiles and launches kernels, on a GPU or on the CPU simulator. It knows no operation."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Protocol

from cukern._plan import Launch, Target
from cukern._script import Script, listed

Launcher = Callable[[int, Sequence[Any]], None]  # Takes a stream and the slots.


class Inlinable:
    """A launcher that is a few lines, which a `Script` takes in place of a call."""

    def __init__(self, write: Callable[[Script, Sequence[str]], None]) -> None:
        self.write = write

    def __call__(self, stream: int, slots: Sequence[Any]) -> None:
        self._alone(stream, slots)

    @cached_property
    def _alone(self) -> Launcher:
        script = Script()
        self.write(script, ["*slots"])
        return script.function("stream", "slots")


def write_launch(script: Script, launcher: Launcher, slots: Sequence[str]) -> None:
    """Adds a launch on `stream`, with the values of the expressions `slots`."""
    if isinstance(launcher, Inlinable):
        launcher.write(script, slots)
    else:
        script.add(f"{script.hold(launcher)}(stream, {listed(slots)})")


class Mailbox(Protocol):
    """Host memory to which a kernel posts one int64 that is not negative."""

    address: int
    running: int  # The address of 8 bytes on the device, which kernels find and leave zero.

    def wait(self, stream: int) -> int:
        """The number, as soon as it is posted. That ends the mailbox's use."""


class Device(Protocol):
    target: Target

    def expect(self, launches: Sequence[Launch]) -> None:
        """A chance to compile at once the kernels whose launchers will be asked for."""

    def launcher(self, launch: Launch) -> Launcher: ...

    def mailbox(self) -> Mailbox: ...

    def is_capturing(self, stream: int) -> bool: ...

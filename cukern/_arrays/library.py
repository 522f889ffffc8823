"""What cukern needs of an array library."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from cukern._layout import Ints
from cukern._plan import Array, ArraySpec
from cukern._script import Hold, Script


class Detour(enum.Enum):
    """The signature of an operand that kernels cannot take as it is.

    The call goes to `forward` in the module of cukern._detours that has this name. Where several
    operands need one, the first listed here is taken.
    """

    FUSION = "fusion"
    DASK = "dask"
    GRADIENT = "gradient"
    OPERATOR = "operator"
    LAZY = "lazy"
    JAX = "jax"
    FOREIGN = "foreign"
    HOST = "host"


class Signature(NamedTuple):
    """What a plan for an array is cached on, in its library's own terms.

    `describe` returns a plain tuple of these fields, which is several times quicker to make.
    """

    library: "Library"
    device: int | None  # None for the host.
    dtype: Any
    shape: Ints
    strides: Ints
    misalignment: int


class Library(ABC):
    """A library whose arrays kernels use in place.

    What every call does with them is given as the text of an expression, for a `Script`.
    """

    strides_count_bytes: bool

    @abstractmethod
    def likeness(self, name: str, array: Array, hold: Hold) -> str:
        """Whether the plans for `array` suit `name`, which may be anything, if it is as aligned."""

    @abstractmethod
    def address(self, name: str) -> str: ...

    @abstractmethod
    def allocation(self, name: str, shape: str, spec: ArraySpec, hold: Hold) -> str:
        """A statement that makes `name` a new, gapless array on the current device."""

    @abstractmethod
    def scratch(self, name: str, size: int, hold: Hold) -> str:
        """The address of new bytes for work on `stream`, which `name` owns as a temporary."""

    @abstractmethod
    def stream(self, device: int | None, hold: Hold) -> str:
        """The handle of the library's current stream."""

    def stream_getter(self, device: int | None) -> Callable[[], int]:
        script = Script()
        script.add(f"return {self.stream(device, script.hold)}")
        return script.function()

    @abstractmethod
    def current_device(self) -> int | None: ...

    @abstractmethod
    def using_device(self, device: int | None) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def to_numpy(self, array: Array) -> np.ndarray[Any, Any]: ...

    def prepare_to_write(self, array: Array, name: str) -> None:  # noqa: B027
        """Raises if `array` is read-only, and otherwise tells the library that it will change."""

    def temporaries(self) -> AbstractContextManager[Any]:
        """Arrays allocated within it may be dropped at once, even while a graph is captured."""
        return nullcontext()

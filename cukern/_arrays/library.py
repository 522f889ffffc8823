"""What cukern needs of an array library."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from cukern._layout import Ints
from cukern._plan import Array, ArraySpec
from cukern._script import Hold

# A function of (shape, strides, dtype), and the last two of those in the library's own terms.
Allocator = tuple[Callable[[Ints, Any, Any], Array], Any, Any]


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
    """A library whose arrays kernels use in place."""

    strides_count_bytes: bool
    address: str  # The text of an expression for the address of the array `{}`.

    @abstractmethod
    def likeness(self, name: str, array: Array, hold: Hold) -> str:
        """The text of a condition on any object `name`.

        It may hold only for what has the signature of `array`, misalignment apart.
        """

    @abstractmethod
    def allocator(self, spec: ArraySpec) -> Allocator:
        """What makes a new, gapless array on the current device."""

    @abstractmethod
    def scratch(self, size: int, stream: int) -> tuple[Any, int]:
        """The owner and the address of some bytes, to be dropped as `temporaries` may be."""

    @abstractmethod
    def stream_getter(self, device: int | None) -> Callable[[], int]:
        """A function that returns the handle of the library's current stream."""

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

"""The records that pass between the layers: an `Operation` turns a `Call` into a `Plan`.

Every launch of a plan receives the same 8-byte *slots*: the operands (an array's address, a
scalar's value, 0 for None), the scratch arrays, the mailbox if the plan waits, then the results.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from math import gcd
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from cukern._dtypes import DType
from cukern._layout import PACK_BYTES, Ints, span

Array = Any  # Of any library.


class ArraySpec(NamedTuple):
    """All that a plan may know of an array."""

    dtype: DType
    shape: Ints
    strides: Ints
    misalignment: int = 0  # Its address, modulo PACK_BYTES.

    @property
    def span_bytes(self) -> int:
        low, high = span(self.shape, self.strides)
        return (high - low) * self.dtype.itemsize

    def is_aligned(self, chunk: int = PACK_BYTES, strides: Sequence[int] = ()) -> bool:
        """Whether its address, and every step by `strides` from there, is a multiple of `chunk`."""
        size = self.dtype.itemsize
        return not (self.misalignment % chunk or gcd(*strides) * size % chunk)


class ScalarSpec(NamedTuple):
    dtype: DType
    weak: bool  # A Python number, as opposed to a NumPy scalar.


Spec = ArraySpec | ScalarSpec | None


class Target(NamedTuple):
    """What a plan may know of the device."""

    cluster_blocks: int  # The most in a cluster: 1 before sm_90.
    shared_bytes: int  # The most that a block may ask for.
    multiprocessors: int = 2  # Few by default, so that on the simulator a fixed grid must loop.


class Call(NamedTuple):
    operation: "Operation"
    operands: tuple[Spec, ...]
    outs: tuple[ArraySpec, ...]  # Empty without `out=`.
    options: tuple[Any, ...]
    target: Target


class Kernel(NamedTuple):
    name: str
    source: str  # Its includes are relative to cuda_src.
    slots: str  # The `struct` format of the slots it receives.


class Launch(NamedTuple):
    kernel: Kernel
    layout: bytes  # The part of its parameters that the plan fixes.
    blocks: int
    threads: int
    cluster_blocks: int = 1
    shared_bytes: int = 0


Check = Callable[[Sequence[Any]], None]  # Raises if the scalars among the slots are unfit.


class Counted(NamedTuple):
    """The launches post a count, which is the first extent of the first `results` results.

    The slot after the mailbox's has its `running` total.
    """

    results: int
    finish: Launch  # Runs once the results exist.
    avoided_by: str


class Verified(NamedTuple):
    """The launches post a number of faults."""

    explain: Callable[[Callable[[int], Any]], Exception]  # Given a slot's array on the host.
    avoided_by: str


class Plan(NamedTuple):
    results: tuple[ArraySpec, ...]
    launches: tuple[Launch, ...] = ()
    scratch: Ints = ()  # Sizes in bytes.
    checks: tuple[Check, ...] = ()
    in_place: Ints = ()  # The operands that a result may replace, element for element.
    wait: Counted | Verified | None = None


Options = tuple[Hashable, ...]

# Takes operands, outs and options. It gives the results, or None if the call is not of its kind.
Shortcut = Callable[[tuple[Any, ...], tuple[Array, ...], Options], Any]


@dataclass(frozen=True, eq=False)
class Operation:
    """A public function, less its signature."""

    name: str
    operands: tuple[str, ...]  # Their names, for errors.
    plan: Callable[[Call], Plan]
    # `express(*operands, *options)` gives the results as expressions, where the operation has any.
    express: Callable[..., Any] | None = None
    # Those of its warm calls, by the shape of the first operand, the newest first.
    shortcuts: dict[Any, tuple[Shortcut, ...]] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        OPERATIONS[id(self)] = self


# By `id`, which is how one passes through a graph that holds only plain data.
OPERATIONS: WeakValueDictionary[int, Operation] = WeakValueDictionary()

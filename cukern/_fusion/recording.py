"""Keeps what a function did for each kind of arguments, and traces it when that will not do."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from types import FunctionType
from typing import Any

import numpy as np

from cukern._fusion.graph import Graph
from cukern._fusion.guards import ABSENT, Guard, guards_of, is_constant, unfused
from cukern._fusion.planning import describe_call, operation_of
from cukern._fusion.trace import Arrange, Derivation, Pin, Trace
from cukern._fusion.tracer import Traced
from cukern._plan import ArraySpec, Operation

Arguments = tuple[Any, ...]
_MOST_RECORDINGS = 256  # For each function.
_LIBRARIES = {"numpy", "cupy", "torch", "jax", "jaxlib", "dask"}  # Whose dtypes can be parsed.

_dtype_of = attrgetter("dtype")


def identity(value: Any) -> Hashable:
    """A key that only what acts as `value` does can have, while `value` lives. Equality is too
    loose: 1, 1.0 and True are equal, and so are 0.0 and -0.0."""
    kind: Any = type(value)
    if value is None or isinstance(value, int | str | np.integer | np.dtype):
        return kind, value
    if isinstance(value, float | np.floating):
        return kind, float(value).hex()
    return kind, tuple(map(identity, value)) if kind is tuple else id(value)


class _Classifiers(dict[type, Callable[[Any], Hashable]]):
    """By an argument's type, what a trace may depend on: an array's dtype, a number's type, or all
    of anything else."""

    def __missing__(self, kind: type) -> Callable[[Any], Hashable]:
        classify: Callable[[Any], Hashable] = identity
        libraries = {base.__module__.partition(".")[0] for base in kind.__mro__}
        if issubclass(kind, Traced):
            classify = type
        elif issubclass(kind, np.generic):
            classify = identity if issubclass(kind, np.flexible) else type
        elif libraries & _LIBRARIES and hasattr(kind, "dtype") and hasattr(kind, "shape"):
            classify = _dtype_of
        self[kind] = classify
        return classify


_CLASSIFIERS = _Classifiers({int: type, float: type, type(None): type, ArraySpec: _dtype_of})
_PINNED: dict[str, Callable[[Any], Hashable]] = {
    "value": identity,
    "shape": attrgetter("shape"),
    "ndim": lambda array: len(array.shape),
}


@dataclass(frozen=True, slots=True)
class Recording:
    graph: Graph
    operation: Operation
    arrange: Arrange | None
    constants: Arguments  # The operands after the arguments.
    derivations: tuple[Derivation, ...]
    statics: tuple[tuple[int, Any], ...]  # The arguments that are no operands, by slot.
    pins: tuple[Pin, ...]
    guards: tuple[Guard, ...]


class Recordings:
    """Those of one function, or of several that are told apart by a `tag`."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Recording] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A pickled copy starts empty: recordings are bound to this process's objects."""
        return Recordings, ()

    def find(
        self,
        function: Callable[..., Any],
        args: Arguments,
        keywords: tuple[str, ...] = (),
        tag: Hashable = None,
    ) -> tuple[Recording | None, Arguments]:
        """What `function` does with `args`, the last of which have `keywords`; and its operands.

        There is no recording for arguments that another trace is following.
        """
        key = [tag, keywords]
        for arg in args:
            key.append(_CLASSIFIERS[type(arg)](arg))
        recording = self._kept.get(kind := tuple(key))
        if recording and recording.pins:
            recording = self._kept.get(_pinned(kind, recording.pins, args))
        if recording:
            for read, owner, name, value in recording.guards:
                if read(owner, name, ABSENT) is not value:
                    recording = None
                    break
        if not recording:
            if any(isinstance(arg, Traced) for arg in args):
                return None, args
            examples = tuple(map(_example, args))
            if any(example is not arg for example, arg in zip(examples, args)):
                recording, operands = self.find(function, examples, keywords, tag)
                given = [args[i] if type(x) is ArraySpec else x for i, x in enumerate(operands)]
                return recording, tuple(given)
            recording = self._record(function, args, keywords, kind)
        if recording.statics or recording.derivations:
            return recording, _operands(recording, args)
        return recording, args + recording.constants

    def _record(
        self, function: Callable[..., Any], args: Arguments, keywords: Sequence[str], kind: Hashable
    ) -> Recording:
        count = len(args) - len(keywords)
        trace = Trace([*_names(function, count), *keywords])
        stand_ins, statics = list(args), []
        for slot, arg in enumerate(args):
            classify = _CLASSIFIERS[type(arg)]
            if classify is identity:
                statics.append((slot, arg))
            elif arg is not None:
                stand_ins[slot] = (trace.number if classify is type else trace.array)(slot, arg)

        guards = guards_of(function, *[arg for _, arg in statics])  # Before it can change them.
        returned = function(*stand_ins[:count], **dict(zip(keywords, stand_ins[count:])))
        graph, arrange = trace.finish(returned)
        recording = Recording(
            *(graph, operation_of(graph), arrange, tuple(trace.operands[len(args) :])),
            *(tuple(trace.derivations), tuple(statics), tuple(sorted(trace.pins)), guards or ()),
        )
        if guards is not None:
            if len(self._kept) >= _MOST_RECORDINGS:
                self._kept.clear()
            self._kept[kind] = self._kept[_pinned(kind, recording.pins, args)] = recording
        return recording


_CALLBACKS = Recordings()


def find_callback(
    function: Callable[..., Any], args: Arguments
) -> tuple[Recording | None, Arguments]:
    """`Recordings.find` for a function that may be made anew for each call, as a lambda is.

    One that holds anything but constants is not kept, because that would keep what it holds alive.
    """
    if type(function) is FunctionType:
        function = unfused(function)
    if type(function) is not FunctionType:
        recordings = _CALLBACKS if is_constant(function) else Recordings()
        return recordings.find(function, args, (), id(function))
    held = function.__defaults__ or ()
    if function.__kwdefaults__:
        held += tuple(function.__kwdefaults__.values())
    if function.__closure__:
        held += tuple([cell.cell_contents for cell in function.__closure__])
    if held and not all(map(is_constant, held)):
        return Recordings().find(function, args)
    tag = id(function.__code__), id(function.__globals__), held and identity(held)
    return _CALLBACKS.find(function, args, (), tag)


def _pinned(kind: Hashable, pins: tuple[Pin, ...], args: Arguments) -> Hashable:
    return kind, pins, tuple([_PINNED[reading](args[slot]) for slot, reading in pins])


def _operands(recording: Recording, args: Arguments) -> Arguments:
    operands = [*args, *recording.constants]
    for slot, _ in recording.statics:
        operands[slot] = None
    for slot, function, slots in recording.derivations:
        first = operands[slots[0]]
        operands[slot] = function(first, operands[slots[1]]) if slots[1:] else function(first)
    return tuple(operands)


def _example(arg: Any) -> Any:
    """`arg` or, for an array of no known library, something with its dtype and shape."""
    if _CLASSIFIERS[type(arg)] is not identity or isinstance(arg, type):
        return arg
    if hasattr(arg, "__dlpack__") or hasattr(arg, "__cuda_array_interface__"):
        return describe_call(("an argument",), (arg,)).operands[0]
    return np.asarray(arg) if isinstance(arg, list) or hasattr(arg, "__array__") else arg


def _names(function: Callable[..., Any], count: int) -> list[str]:
    """The names of the first `count` positional arguments."""
    code = getattr(function, "__code__", None)
    names = code.co_varnames[: code.co_argcount] if code else ()
    names = names[1:] if inspect.ismethod(function) else names
    return [names[i] if i < len(names) else f"argument {i}" for i in range(count)]

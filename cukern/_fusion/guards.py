"""Finds all that a function can read besides its arguments, to tell when a trace of it is stale.

Its bytecode names each global and closure variable that it reads, and the attributes that it takes
straight from them. Where each such path ends in something that cannot change, or in a function of
which the same holds, the trace stands for as long as every path leads to the same objects.
"""

import builtins
import dis
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from cukern._fusion.tracer import FUNCTIONS

ABSENT = object()

_IMMUTABLE = (type(None), bool, int, float, str, bytes, range)
_PURE = (
    *(abs, all, any, bool, dict, divmod, enumerate, float, int, isinstance, len, list, map, max),
    *(min, pow, range, reversed, round, sorted, str, sum, tuple, zip),
    *(np.dtype, np.finfo, np.iinfo, np.result_type, *FUNCTIONS),
)
_UNTRACEABLE = ("IMPORT_NAME", "LOAD_BUILD_CLASS", "LOAD_NAME")

# It holds while `read(owner, name, ABSENT) is value`. A plain tuple unpacks quickest.
Guard = tuple[Callable[[Any, str, Any], Any], Any, str, Any]


class _Path(NamedTuple):
    is_global: bool
    name: str
    attributes: list[str]


class _Unguardable(Exception):
    pass


def guards_of(*roots: Any) -> tuple[Guard, ...] | None:
    """The guards on all that `roots` can reach, or None if some of it can change unseen."""
    finder = _Finder()
    try:
        for root in roots:
            finder.visit(root)
    except _Unguardable:
        return None
    return tuple(finder.guards.values())


def is_constant(value: Any) -> bool:
    """Whether `value` never changes and, if it is called, depends on its arguments alone."""
    kind = type(value)
    if kind in _IMMUTABLE or isinstance(value, np.dtype | np.number | np.bool_):
        return True
    if kind is np.ufunc:
        return getattr(np, value.__name__, None) is value
    if kind is BuiltinFunctionType and value.__module__ in ("math", "_operator"):
        return True
    if kind is FunctionType:
        return _is_ours(value) and unfused(value) is value
    if isinstance(value, type) and issubclass(value, np.generic | Exception):
        return value.__module__ in ("builtins", "numpy", "ml_dtypes")
    is_torch_dtype = kind is getattr(sys.modules.get("torch"), "dtype", None)
    return is_torch_dtype or any(value is pure for pure in _PURE)


def unfused(function: FunctionType) -> Any:
    """The function behind a fused one, which is the only wrapper of ours; or `function` itself."""
    return getattr(function, "__wrapped__", function) if _is_ours(function) else function


def _is_ours(function: FunctionType) -> bool:
    return function.__globals__.get("__package__") == "cukern"


class _Finder:
    def __init__(self) -> None:
        self.guards: dict[tuple[int, str], Guard] = {}
        self._seen: set[FunctionType] = set()

    def visit(self, value: Any) -> None:
        if is_constant(value):
            return
        if type(value) is tuple:
            for item in value:
                self.visit(item)
        elif type(value) is partial:
            self.visit((value.func, value.args))
            self._visit_items(value.keywords)
        elif type(value) is not FunctionType:
            raise _Unguardable
        elif value not in self._seen:
            self._seen.add(value)
            self._visit_function(value)

    def _visit_function(self, function: FunctionType) -> None:
        if (original := unfused(function)) is not function:
            return self.visit(original)
        for name in ("__defaults__", "__kwdefaults__", "__dict__"):
            held = getattr(function, name)
            if isinstance(held, dict):
                self._visit_items(held)
            elif held:
                self.visit(self._read(getattr, function, name))
        code = self._read(getattr, function, "__code__")  # A notebook's autoreload replaces it.
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        for is_global, name, attributes in _paths(code):
            if is_global:
                value = self._read(dict.get, function.__globals__, name)
                value = getattr(builtins, name, ABSENT) if value is ABSENT else value
            elif name in cells:
                value = self._read(getattr, cells[name], "cell_contents")
            else:
                continue  # A local variable that an inner function reads.
            for attribute in attributes:
                if is_constant(value):
                    break
                value = self._read(getattr, value, attribute)
            self.visit(value)

    def _visit_items(self, items: dict[str, Any]) -> None:
        for name in items:
            self.visit(self._read(dict.get, items, name))

    def _read(self, read: Callable[..., Any], owner: Any, name: str) -> Any:
        try:
            value = read(owner, name, ABSENT)
        except Exception:  # An empty cell, or a property that fails: the function may not read it.
            raise _Unguardable from None
        self.guards[id(owner), name] = (read, owner, name, value)
        return value


@lru_cache(maxsize=1024)
def _paths(code: CodeType) -> list[_Path]:
    return list(_find_paths(code))


def _find_paths(code: CodeType) -> Iterator[_Path]:
    attributes: list[str] = []
    for instruction in dis.get_instructions(code):
        opname = instruction.opname
        if opname in ("LOAD_ATTR", "LOAD_METHOD"):
            attributes.append(instruction.argval)
        elif opname != "EXTENDED_ARG":
            attributes = []
        if opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            yield _Path(opname == "LOAD_GLOBAL", instruction.argval, attributes)
        elif opname in _UNTRACEABLE:
            yield _Path(True, "", [])  # No global has this name, so nothing vouches for it.
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _find_paths(constant)

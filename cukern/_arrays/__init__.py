"""Describes operands: one small adapter for each array library, imported when its arrays arrive."""

import sys
from collections.abc import Callable
from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np

from cukern import _dtypes
from cukern._arrays.library import Detour, Library, Signature
from cukern._layout import MOST_AXES, Ints, dense_strides
from cukern._plan import ArraySpec, ScalarSpec, Spec

# Gives an operand's signature, and the value of its slot.
Describe = Callable[[Any], tuple[Any, Any]]

_PYTHON_SCALARS = {bool: _dtypes.BOOL, int: _dtypes.INT64, float: _dtypes.FLOAT64}
_ADAPTERS = (("numpy", "ndarray"), ("cupy", "ndarray"), ("torch", "Tensor"))
_DETOURS = (
    ("cukern._fusion.tracer", "Traced", Detour.FUSION),
    ("dask.array", "Array", Detour.DASK),
    ("jax", "Array", Detour.JAX),
    ("jax.core", "Tracer", Detour.JAX),
)


def _is(kind: type, module: str, name: str) -> bool:
    """Whether `kind` derives from a class of a module, without importing that."""
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


def _describer(kind: type) -> Describe:
    if _is(kind, "numpy.ma", "MaskedArray"):
        raise TypeError("a masked array would lose its mask; pass array.filled(value) instead")
    if _is(kind, "torch", "Tensor") and import_module("cukern._arrays.torch").is_virtual(kind):
        return import_module("cukern._detours.operator").describe
    for module, name in _ADAPTERS:
        if _is(kind, module, name):
            return import_module(f"cukern._arrays.{module}").describe
    if issubclass(kind, np.generic):
        return lambda scalar: (type(scalar), scalar.item())
    for number in _PYTHON_SCALARS:
        if issubclass(kind, number):
            return lambda scalar: (number, number(scalar))
    detour = next((detour for module, name, detour in _DETOURS if _is(kind, module, name)), None)
    return lambda operand: (detour or _unknown(operand), None)


def _unknown(operand: Any) -> Detour:
    shares_memory = hasattr(operand, "__dlpack__") or hasattr(operand, "__cuda_array_interface__")
    return Detour.FOREIGN if shares_memory else Detour.HOST


class _Describers(dict[type, Describe | None]):
    def __missing__(self, kind: type) -> Describe:
        self[kind] = describe = _describer(kind)
        return describe


# By an operand's type. None means that the type is the signature and the operand the value.
DESCRIBERS = _Describers(dict.fromkeys([*_PYTHON_SCALARS, type(None)]))


def describe(operand: Any) -> tuple[Any, Any]:
    """An operand's signature, and the value of its slot."""
    describer = DESCRIBERS[type(operand)]
    return (type(operand), operand) if describer is None else describer(operand)


def library_of(array: Any) -> Library:
    """The library of an array that kernels use in place."""
    return Signature(*describe(array)[0]).library


@lru_cache(maxsize=1024)  # A call on a new shape has mostly old operands.
def spec_of(signature: Any, name: str) -> Spec:
    """What a plan may know of the operand `name`, which has this signature."""
    if signature is type(None):
        return None
    if signature in _PYTHON_SCALARS:
        return ScalarSpec(_PYTHON_SCALARS[signature], weak=True)
    if isinstance(signature, type):
        real = tuple(dtype for dtype in _dtypes.NUMBERS if dtype.kind != "c")
        return ScalarSpec(_dtypes.parse(signature, f"the dtype of {name}", real), weak=False)

    library, _, native_dtype, shape, strides, misalignment = Signature(*signature)
    dtype = _array_dtype(native_dtype, shape, name)
    unit = dtype.itemsize if library.strides_count_bytes else 1
    if not is_element_aligned(dtype.itemsize, misalignment, shape, strides, unit):
        raise ValueError(
            f"the elements of {name} do not lie at multiples of their {dtype.itemsize} bytes, "
            "which a GPU cannot read; pass a copy"
        )
    return ArraySpec(dtype, tuple(shape), tuple([step // unit for step in strides]), misalignment)


def dense_spec(native_dtype: Any, shape: Ints, name: str) -> ArraySpec:
    """The operand `name`, where it has no memory yet but will be aligned and in C order."""
    return ArraySpec(_array_dtype(native_dtype, shape, name), shape, dense_strides(shape))


def _array_dtype(native_dtype: Any, shape: Ints, name: str) -> _dtypes.DType:
    if len(shape) > MOST_AXES:
        raise ValueError(f"{name} has {len(shape)} axes; expected at most {MOST_AXES}")
    return _dtypes.parse(native_dtype, f"the dtype of {name}", _dtypes.NUMBERS)


def is_element_aligned(itemsize: int, address: int, shape: Ints, strides: Ints, unit: int) -> bool:
    uneven = [step % unit for extent, step in zip(shape, strides) if extent > 1]
    return 0 in shape or not (address % itemsize or any(uneven))

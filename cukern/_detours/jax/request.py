"""A call without its arrays, which JAX carries apart, and the plan that it has for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from cukern._arrays import dense_spec, spec_of
from cukern._arrays.library import Detour
from cukern._detours.families import ANY_TARGET, Family, family_of
from cukern._dtypes import (
    COMPLEX64,
    COMPLEX128,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT32,
    UINT64,
    DType,
)
from cukern._plan import ArraySpec, Call, Operation, Options, Plan, Target

_NARROW = {INT64: INT32, UINT64: UINT32, FLOAT64: FLOAT32, COMPLEX128: COMPLEX64}


class Form(NamedTuple):
    """All that a plan depends on, besides the arrays."""

    operation: Operation
    signatures: tuple[Any, ...]  # `Detour.JAX` for an array.
    options: Options
    x64: bool

    @property
    def array_slots(self) -> list[int]:
        return [slot for slot, signature in enumerate(self.signatures) if signature is Detour.JAX]

    def plan(self, arrays: Sequence[Any], target: Target = ANY_TARGET) -> Plan:
        """The plan for anything with a shape and a dtype. `target` affects only its launches."""
        given = dict(zip(self.array_slots, arrays))
        specs = [
            dense_spec(given[slot].dtype, given[slot].shape, name)
            if slot in given
            else spec_of(signature, name)
            for slot, (signature, name) in enumerate(zip(self.signatures, self.operation.operands))
        ]
        plan = self.operation.plan(Call(self.operation, tuple(specs), (), self.options, target))
        family = family_of(self.operation)
        if self.x64 or family not in (Family.COUNT, Family.SEARCH):
            return plan
        size = max(prod(array.shape) for array in arrays)
        for spec in plan.results:
            most = size // (prod(spec.shape) or size or 1) if family is Family.COUNT else size
            if spec.dtype is INT64 and most > INT32.bounds[1]:
                raise OverflowError(
                    f"{self.operation.name} could count up to {most}, which does not fit int32; "
                    "enable jax_enable_x64"
                )
        return plan

    def result_dtype(self, spec: ArraySpec) -> np.dtype[Any]:
        return (spec.dtype if self.x64 else _NARROW.get(spec.dtype, spec.dtype)).numpy


@dataclass(eq=False, slots=True)  # JAX caches on it, and equality would take 0.0 for -0.0.
class Request:
    form: Form
    values: Sequence[Any]  # Of the operands' slots: None for an array.

    def __repr__(self) -> str:
        return self.form.operation.name

    def operands(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        """As the caller gave them, but with these arrays."""
        rest = iter(arrays)
        return tuple(
            next(rest) if kind is Detour.JAX else None if value is None else kind(value)
            for kind, value in zip(self.form.signatures, self.values)
        )


def narrowed(options: Options) -> Options:
    """`options` for JAX without x64, so that kernels write 32-bit results in the first place."""
    if INT64 in options:
        low, high = INT32.bounds
        for number in options:
            if isinstance(number, int) and not low <= number <= high:
                raise OverflowError(f"{number} does not fit int32; enable jax_enable_x64")
    return tuple([_NARROW.get(each, each) if type(each) is DType else each for each in options])

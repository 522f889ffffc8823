"""JAX arrays and tracers: an operation on them is bound as a JAX primitive."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from cukern._arrays import describe
from cukern._arrays.library import Detour
from cukern._detours import foreign
from cukern._detours.jax.eager import adopt, device_of
from cukern._detours.jax.primitive import PRIMITIVE
from cukern._detours.jax.request import Form, Request, narrowed
from cukern._dispatch import argument_names
from cukern._plan import Array, Operation, Options


def forward(
    operation: Operation, operands: Sequence[Any], outs: Sequence[Array], options: Options
) -> Any:
    signatures, values = zip(*map(describe, operands))
    arrays = [x for x, signature in zip(operands, signatures) if not isinstance(signature, type)]
    if outs or signatures.count(Detour.JAX) < len(arrays):
        return _forward_mixed(operation, operands, outs, options)

    if len(arrays) > 1 and any(x.weak_type for x in arrays):
        arrays = _promote_weak_scalars(arrays)
    x64 = jax.config.jax_enable_x64
    form = Form(operation, signatures, options if x64 else narrowed(options), x64)
    results = PRIMITIVE.bind(*arrays, request=Request(form, values))
    return results[0] if len(results) == 1 else tuple(results)


def _promote_weak_scalars(arrays: Sequence[Array]) -> list[Array]:
    """`jax.jit` makes a Python number an array, which still must not widen others of its kind."""
    strong = [x.dtype for x in arrays if not x.weak_type]

    def follows(x: Array) -> bool:
        kind = np.integer if x.dtype.kind == "i" else np.floating
        alike = all(jax.numpy.issubdtype(dtype, kind) for dtype in (x.dtype, *strong))
        return bool(strong) and alike and x.weak_type and x.ndim == 0

    return [x.astype(jax.numpy.result_type(*strong)) if follows(x) else x for x in arrays]


def _forward_mixed(
    operation: Operation, operands: Sequence[Any], outs: Sequence[Array], options: Options
) -> Any:
    """With `out`, or with another library's arrays among the operands."""
    named = zip(argument_names(operation, len(outs)), (*operands, *outs))
    arrays = {name: x for name, x in named if not isinstance(describe(x)[0], type)}
    if any(isinstance(out, jax.Array) for out in outs):
        raise TypeError("out is a JAX array, which cannot be written; use the result instead")

    if traced := [name for name, x in arrays.items() if isinstance(x, jax.core.Tracer)]:
        if outs:
            raise TypeError(f"{traced[0]} is being traced, so out cannot be written; leave it out")
        for name, x in arrays.items():
            if not isinstance(x, jax.Array | np.ndarray | list | tuple):
                raise TypeError(
                    f"{traced[0]} is being traced but {name} has type {type(x).__name__}; "
                    "expected a JAX or NumPy array"
                )
        # JAX takes host arrays for constants of the program, wherever that runs.
        constants = [
            jax.numpy.asarray(x) if name in arrays else x
            for name, x in zip(operation.operands, operands)
        ]
        return forward(operation, constants, (), options)

    places = {n: device_of(x.sharding, n) for n, x in arrays.items() if isinstance(x, jax.Array)}
    results = foreign.forward(operation, operands, outs, options)
    first = next(iter(arrays))
    if outs or first not in places:
        return results
    adopted = adopt(results, places[first])
    return adopted[0] if len(adopted) == 1 else tuple(adopted)

"""The one primitive of all operations, and its rules for JAX's transformations."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from cukern._arrays.numpy import simulates
from cukern._detours.jax import eager
from cukern._detours.jax.batching import absorb_batch
from cukern._detours.jax.custom_call import CustomCall, stage_round_trip
from cukern._detours.jax.request import Request
from cukern._plan import Array

PRIMITIVE = Primitive("cukern")
PRIMITIVE.multiple_results = True


def _result_types(*arrays: Any, request: Request) -> list[Any]:
    form = request.form
    plan = form.plan(arrays)
    for check in plan.checks:
        check(request.values)
    if plan.wait:
        raise TypeError(
            f"{form.operation.name} waits for its data, which JAX cannot trace; "
            f"pass {plan.wait.avoided_by}"
        )
    return [jax.core.ShapedArray(spec.shape, form.result_dtype(spec)) for spec in plan.results]


def _stage(platform: str, *arrays: Array, request: Request) -> Any:
    if platform == "cpu" and not simulates():
        return stage_round_trip(request, arrays)
    index = None if platform == "cpu" else jax.local_devices(backend=platform)[0].local_hardware_id
    custom_call = CustomCall(request.form, arrays, index)

    def callback(*arguments: Any) -> None:
        custom_call.launch(request.values, (), *arguments)

    # The launches depend on nothing but the buffers' addresses, and XLA watches those.
    return custom_call.stage(callback, arrays, replay=True)


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], *, request: Request) -> Any:
    batched = [axis is not None for axis in axes]
    arrays = [
        x if axis is None else jax.numpy.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes)
    ]
    if absorbed := absorb_batch(request, arrays, batched):
        request, arrays = absorbed
        results = PRIMITIVE.bind(*arrays, request=request)
    else:

        def one(slices: list[Array | None]) -> Any:
            each = [x if piece is None else piece for x, piece in zip(arrays, slices)]
            return PRIMITIVE.bind(*each, request=request)

        results = jax.lax.map(one, [x if flag else None for x, flag in zip(arrays, batched)])
    return results, [0] * len(results)


def _differentiate(arrays: Sequence[Array], tangents: Any, *, request: Request) -> Any:
    results = PRIMITIVE.bind(*arrays, request=request)
    if any(jax.numpy.issubdtype(result.dtype, np.inexact) for result in results):
        raise NotImplementedError(
            f"{request.form.operation.name} has no gradient in JAX; wrap its arrays in "
            "jax.lax.stop_gradient, or give it a rule with jax.custom_vjp"
        )
    return results, [np.zeros(result.shape, jax.dtypes.float0) for result in results]


PRIMITIVE.def_impl(eager.run)
PRIMITIVE.def_abstract_eval(_result_types)
batching.primitive_batchers[PRIMITIVE] = _batch
ad.primitive_jvps[PRIMITIVE] = _differentiate
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(PRIMITIVE, mlir.lower_fun(partial(_stage, _platform)), _platform)

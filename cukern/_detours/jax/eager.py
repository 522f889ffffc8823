"""Calls on concrete JAX arrays."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np

from cukern._arrays.numpy import simulates
from cukern._detours import foreign
from cukern._detours.jax.custom_call import CustomCall, using_device
from cukern._detours.jax.request import Form, Request
from cukern._layout import Ints
from cukern._plan import Array, Counted, Verified


class _Placed(NamedTuple):
    shape: Ints
    dtype: Any
    sharding: Any


def run(*arrays: Array, request: Request) -> Sequence[Array]:
    form = request.form
    if len({x.sharding for x in arrays}) > 1:
        arrays = _beside_committed(arrays)
    if program := _program(form, *[(x.shape, x.dtype, x.sharding) for x in arrays]):
        return program.run(request, arrays)
    results = foreign.forward(form.operation, request.operands(arrays), (), form.options)
    return adopt(results, device_of(arrays[0].sharding, "the first array"))


def _beside_committed(arrays: tuple[Array, ...]) -> tuple[Array, ...]:
    """As in JAX, an array that was not put on a device follows those that were."""
    home, *_ = next((x for x in arrays if x.committed), arrays[0]).sharding.device_set
    return tuple([x if x.committed else jax.device_put(x, home) for x in arrays])


def adopt(results: Any, device: Any) -> list[Array]:
    """Copies one or a tuple of NumPy's or CuPy's arrays into JAX's memory. Nothing compiles."""
    views = []
    with using_device(None if device.platform == "cpu" else device.local_hardware_id):
        for result in results if isinstance(results, tuple) else [results]:
            result = result.astype(jax.dtypes.canonicalize_dtype(result.dtype), "C", copy=False)
            if device.platform == "cpu":
                views.append(result)
            elif result.size:
                views.append(jax.dlpack.from_dlpack(result))
            else:  # It has no memory to share.
                views.append(np.empty(result.shape, result.dtype))
    # CuPy's pool knows nothing of JAX's streams, so the views must outlive the copies.
    return jax.block_until_ready(jax.device_put(views, device, may_alias=False))


def device_of(sharding: Any, name: str) -> Any:
    """The one device that the array `name` is on."""
    device, *others = sharding.device_set
    if others:
        raise ValueError(
            f"{name} is spread over {len(others) + 1} devices; expected one, or a call inside "
            "jax.shard_map"
        )
    if device.platform not in ("cpu", "gpu", "cuda"):
        raise TypeError(f"{name} is on a {device.platform}; expected a GPU or a CPU")
    return device


class _Program:
    """One XLA program for every value of the scalars.

    XLA could only carry them to the device, so they wait here for the callback. It runs when the
    program is put on the stream, which on a GPU is before the call to JAX returns.
    """

    def __init__(self, custom_call: CustomCall) -> None:
        def cukern(*arrays: Array) -> Any:
            return custom_call.stage(self._callback, arrays, replay=False)

        self._custom_call, self._jitted = custom_call, jax.jit(cukern)
        self._lock = threading.Lock()
        self._values: Sequence[Any] = ()
        self._mailbox: Any = None
        self._stream: int | None = None

    def _callback(self, *arguments: Any) -> None:
        mailbox = [self._mailbox.address] if self._mailbox else []
        self._stream = self._custom_call.launch(self._values, mailbox, *arguments)

    def run(self, request: Request, arrays: Sequence[Array]) -> Sequence[Array]:
        plan = self._custom_call.plan
        for check in plan.checks:
            check(request.values)
        with self._lock:
            self._mailbox = mailbox = self._custom_call.mailbox() if plan.wait else None
            self._values, self._stream = request.values, None
            try:
                results = self._jitted(*arrays)
                if self._stream is None and plan.launches:
                    jax.block_until_ready(results)
            except BaseException:
                _program.cache_clear()  # A callback still to come must not pass for a later call's.
                raise
            stream = self._stream or 0
        if isinstance(plan.wait, Verified) and mailbox and mailbox.wait(stream):
            raise plan.wait.explain(lambda slot: np.asarray(request.operands(arrays)[slot]))
        return results


@lru_cache(maxsize=1024)
def _program(form: Form, *described: Any) -> _Program | None:
    """None where XLA cannot run the call, and NumPy or CuPy must borrow its arrays."""
    arrays = [_Placed(*fields) for fields in described]
    names = [form.operation.operands[slot] for slot in form.array_slots]
    first, *others = [device_of(array.sharding, name) for array, name in zip(arrays, names)]
    for other, name in zip(others, names[1:]):
        if other != first:
            raise ValueError(
                f"{names[0]} is on {first} but {name} is on {other}; move them to the same place"
            )
    on_cpu = first.platform == "cpu"
    if on_cpu and not simulates():
        return None
    custom_call = CustomCall(form, arrays, None if on_cpu else first.local_hardware_id)
    plan = custom_call.plan
    # XLA compiles for each shape, and may leave out a step whose result is empty.
    if isinstance(plan.wait, Counted) or (plan.wait and 0 in plan.results[0].shape):
        return None
    return _Program(custom_call)

"""A plan as a step of an XLA program: XLA allocates its memory and calls back with its stream."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from cukern._arrays.dlpack import data_address
from cukern._detours.jax.request import Form, Request
from cukern._dispatch import call, device_at
from cukern._plan import Array, Plan
from cukern._runtime import Launcher, Mailbox


def using_device(index: int | None) -> AbstractContextManager[Any]:
    return nullcontext() if index is None else import_module("cupy").cuda.Device(index)


class CustomCall:
    """A plan for the GPU `index` and any others like it, or with None for the simulator."""

    def __init__(self, form: Form, arrays: Sequence[Any], index: int | None) -> None:
        with using_device(index):
            self._device = device_at(index)
        self.form, self.plan = form, form.plan(arrays, self._device.target)
        self._index, self._slots = index, form.array_slots
        self._launchers = cache(self._compile)

    def _compile(self, index: int | None) -> list[Launcher]:
        with using_device(index):
            device = device_at(index)
            device.expect(self.plan.launches)
            return [device.launcher(launch) for launch in self.plan.launches]

    def mailbox(self) -> Mailbox:
        with using_device(self._index):
            return self._device.mailbox()

    def stage(self, callback: Callable[..., None], arrays: Sequence[Array], replay: bool) -> Any:
        """The results, in the program being traced. `callback` must `launch`.

        With `replay`, XLA may record its launches in a CUDA graph, and not call it again.
        """
        if not self.plan.launches:  # All are empty.
            specs = self.plan.results
            return [jax.numpy.zeros(spec.shape, self.form.result_dtype(spec)) for spec in specs]
        self._launchers(self._index)  # XLA would bury an error that came from the callback.
        return _stage(self.form, self.plan, callback, arrays, replay)

    def launch(
        self,
        values: Sequence[Any],
        mailbox: Sequence[int],
        context: Any,
        outputs: tuple[list[Any], list[Any]],
        *inputs: Any,
    ) -> int:
        """Launches on XLA's buffers, and returns the stream. `mailbox` is an address or nothing."""
        scratch, results = outputs
        slots = [*values, *map(data_address, scratch), *mailbox, *map(data_address, results)]
        for slot, buffer in zip(self._slots, inputs):
            slots[slot] = data_address(buffer)
        index, stream = None, 0
        if self._index is not None:
            index, stream = results[0].__dlpack_device__()[1], context.stream
        with using_device(index):
            for launch in self._launchers(index):
                launch(stream, slots)
        return stream


def stage_round_trip(request: Request, arrays: Sequence[Array]) -> Any:
    """The results in a program for the CPU, whose arrays are sent to a GPU and back."""
    form = request.form

    def callback(context: Any, outputs: tuple[list[Any], list[Any]], *inputs: Any) -> None:
        operands = request.operands([np.asarray(buffer) for buffer in inputs])
        results = call(form.operation, operands, None, form.options)
        for buffer, result in zip(outputs[1], results if isinstance(results, tuple) else [results]):
            np.asarray(buffer)[...] = result

    return _stage(form, form.plan(arrays)._replace(scratch=()), callback, arrays, replay=False)


def _stage(
    form: Form, plan: Plan, callback: Callable[..., None], arrays: Sequence[Array], replay: bool
) -> list[Array]:
    with jax.enable_x64(True):  # A kernel writes the width that it was planned for.
        scratch = [jax.ShapeDtypeStruct((size,), np.uint8) for size in plan.scratch]
        results = [jax.ShapeDtypeStruct(spec.shape, spec.dtype.numpy) for spec in plan.results]
        run = buffer_callback(callback, (scratch, results), command_buffer_compatible=replay)
        _, written = run(*arrays)
        return [array.astype(form.result_dtype(spec)) for array, spec in zip(written, plan.results)]

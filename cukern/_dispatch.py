"""The one way into the kernels: describe the operands, find what is bound to them, and run it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

from cukern import _overlap
from cukern._arrays import describe, library_of, spec_of
from cukern._arrays.library import Detour, Library, Signature
from cukern._arrays.numpy import simulates
from cukern._dynamo import opaque
from cukern._execute import value_names, write_plan
from cukern._layout import span
from cukern._plan import (
    OPERATIONS,
    Array,
    ArraySpec,
    Call,
    Check,
    Operation,
    Options,
    Plan,
    Shortcut,
)
from cukern._runtime import Device, install
from cukern._script import Script, listed
from cukern._shortcut import shortcut_for
from cukern._skeletons.map import plan_elementwise

COPY = Operation("copy", ("x",), plan_elementwise, lambda x: x)

_MOST_PLANS = 4096
_MOST_SHAPES = 512  # That have shortcuts, for each operation.
_MOST_ALIKE = 4  # The shortcuts that a call may have to try.
_SHAPED: set[type] = set()  # The types of array whose shape it is cheap and harmless to read.

# `run(operands, outs, *values)`, with the value of each operand's slot and then of each out's.
Run = Callable[..., Any]


@dataclass(slots=True)
class _Bound:
    run: Run
    checks: tuple[Check, ...] = ()
    body: Script | None = None  # What a shortcut runs. A detour has none: it ends in another call.
    results: tuple[ArraySpec, ...] = ()
    calls: int = 0  # Those that no shortcut took.


@opaque
def call(
    operation: Operation, operands: tuple[Any, ...], out: Any = None, options: Options = ()
) -> Any:
    """Runs `operation`, and returns its result, or a tuple if it has several.

    An operand is an array, None, or a scalar that reaches the kernel at run time. Plans are cached
    on `options`, so those that are equal must mean the same.
    """
    outs = () if out is None else out if isinstance(out, tuple) else (out,)
    first = operands[0]
    for shortcut in operation.shortcuts.get(type(first) in _SHAPED and first.shape, ()):
        if (results := shortcut(operands, outs, options)) is not None:
            return results

    signatures, values = zip(*map(describe, operands + outs))
    bound = _bind(operation, options, *signatures)
    for check in bound.checks:
        check(values)
    bound.calls += 1
    # Ever more rarely, so that calls which oust one another's shortcuts lose little by it.
    if bound.body and bound.calls > 1 and bound.calls.bit_count() == 1:
        shortcut = shortcut_for(operands, outs, options, bound.checks, bound.body)
        keep_shortcut(operation, first, shortcut)
    return bound.run(operands, outs, *values)


def keep_shortcut(operation: Operation, first: Any, shortcut: Shortcut) -> None:
    """Has it tried on later calls whose first operand has the shape of `first`."""
    if isinstance(describe(first)[0], tuple):
        _SHAPED.add(type(first))
    shortcuts, shape = operation.shortcuts, type(first) in _SHAPED and first.shape
    if len(shortcuts) >= _MOST_SHAPES:
        shortcuts.clear()
    shortcuts[shape] = (shortcut, *shortcuts.get(shape, ()))[:_MOST_ALIKE]


def planned_results(
    operation: Operation, operands: tuple[Any, ...], options: Options
) -> tuple[ArraySpec, ...]:
    """What a call without `out` is meant to give, if its operands need no detour."""
    return _bind(operation, options, *[describe(operand)[0] for operand in operands]).results


def forget_plans() -> None:
    """Has every call planned afresh."""
    _bind.cache_clear()
    for operation in list(OPERATIONS.values()):
        operation.shortcuts.clear()


@lru_cache(maxsize=256)
def argument_names(operation: Operation, out_count: int) -> tuple[str, ...]:
    outs = ["out"] if out_count == 1 else [f"out[{index}]" for index in range(out_count)]
    return (*operation.operands, *outs)


@lru_cache(maxsize=_MOST_PLANS)
def _bind(operation: Operation, options: Options, *signatures: Any) -> _Bound:
    count = len(operation.operands)
    names = argument_names(operation, len(signatures) - count)
    for name, signature in zip(names[count:], signatures[count:]):
        if isinstance(signature, type):
            raise TypeError(f"{name} has type {signature.__name__}; expected an array")
    detours = [signature for signature in signatures if isinstance(signature, Detour)]
    if detours:
        return _detour(min(detours, key=list(Detour).index), operation, options)
    arrays = {name: Signature(*s) for name, s in zip(names, signatures) if isinstance(s, tuple)}
    if not arrays:
        return _detour(Detour.HOST, operation, options)

    first_name, first = next(iter(arrays.items()))
    for name, other in arrays.items():
        if other.device != first.device:
            raise ValueError(
                f"{first_name} is on {_place(first)} but {name} is on {_place(other)}; "
                "move them to the same place"
            )
    if first.device is None and not simulates():
        return _detour(Detour.HOST, operation, options)

    specs = tuple([spec_of(signature, name) for signature, name in zip(signatures, names)])
    outs: Any = specs[count:]
    library, index = first.library, first.device
    with library.using_device(index):
        device = device_at(index)
        plan = operation.plan(Call(operation, specs[:count], outs, options, device.target))
        body = write_plan(operation, plan, bool(outs), library, device, index)
    parameters = ("operands", "outs", *value_names(len(signatures)))
    run = plain = body.function(*parameters)
    if outs:
        libraries = [arrays[name].library for name in names[count:]]
        run = _guarding_outs(run, operation, options, plan, specs, names[count:], libraries)
    for other_library in {signature.library for signature in arrays.values()} - {library}:
        streams = library.stream_getter(index), other_library.stream_getter(index)
        run = _joining_streams(run, device, *streams)
    if run is not plain:
        body = Script()
        body.add(f"return {body.hold(run)}{listed(parameters)}")
    if index is not None and _module("_runtime.gpu").gpu_count() > 1:
        run, body = _on_device(run, library, index), Script(body)
        body.add(f"if {body.hold(library.current_device)}() != {body.hold(index)}: return None")
    return _Bound(run, plan.checks, body, plan.results)


def device_at(index: int | None) -> Device:
    """A GPU, which must be the current one, or for None the simulator."""
    if index is None:
        return _module("_runtime.simulator").SIMULATOR
    if obstacle := install.obstacle():
        raise RuntimeError(f"cukern cannot use the GPU, because {obstacle}")
    return _module("_runtime.gpu").gpu(index)


@cache
def _module(name: str) -> Any:
    return import_module(f"cukern.{name}")


def _place(signature: Signature) -> str:
    return "the host" if signature.device is None else f"GPU {signature.device}"


def _detour(detour: Detour, operation: Operation, options: Options) -> _Bound:
    """Detours sit above this module: they convert operands and `call` again."""
    forward = _module(f"_detours.{detour.value}").forward
    return _Bound(lambda operands, outs, *values: forward(operation, operands, outs, options))


def _on_device(run: Run, library: Library, index: int) -> Run:
    def run_on_device(*arguments: Any) -> Any:
        if library.current_device() == index:
            return run(*arguments)
        with library.using_device(index):
            return run(*arguments)

    return run_on_device


def _joining_streams(run: Run, gpu: Any, own_stream: Any, other_stream: Any) -> Run:
    """Orders the call within a second library's stream too."""

    def run_joined(*arguments: Any) -> Any:
        own, other = own_stream(), other_stream()
        if own == other or gpu.is_capturing(own):  # A graph cannot wait for work outside it.
            return run(*arguments)
        gpu.order(other, own)
        try:
            return run(*arguments)
        finally:
            gpu.order(own, other)

    return run_joined


def _guarding_outs(
    run: Run,
    operation: Operation,
    options: Options,
    plan: Plan,
    specs: Sequence[Any],
    names: Sequence[str],
    libraries: Sequence[Library],
) -> Run:
    """Refuses `out` arrays that cannot be written, and copies the inputs that they would spoil."""
    count = len(operation.operands)
    pairs = []
    for out, name in enumerate(names, count):
        if _overlap.overlaps_itself(specs[out]):
            raise ValueError(f"{name} has elements that share memory; expected distinct ones")
        for other in range(out):
            if isinstance(specs[other], ArraySpec):
                same = other in plan.in_place and _overlap.same_layout(specs[other], specs[out])
                (low, high), (out_low, out_high) = _byte_span(specs[other]), _byte_span(specs[out])
                pairs.append((other, out, low - out_high, high - out_low, same))

    def run_guarded(operands: tuple[Any, ...], outs: tuple[Array, ...], *values: Any) -> Any:
        for other, out, nearest, farthest, same in pairs:
            distance = values[out] - values[other]
            if not nearest < distance < farthest or (same and distance == 0):
                continue
            if _overlap.overlaps(specs[other], specs[out], distance):
                if other >= count:
                    raise ValueError("the arrays of out share memory; expected separate ones")
                with library_of(operands[other]).temporaries():
                    copy = call(COPY, (operands[other],))
                return call(
                    operation, (*operands[:other], copy, *operands[other + 1 :]), outs, options
                )
        for library, array, name in zip(libraries, outs, names):
            library.prepare_to_write(array, name)
        return run(operands, outs, *values)

    return run_guarded


def _byte_span(spec: ArraySpec) -> tuple[int, int]:
    low, high = span(spec.shape, spec.strides)
    return low * spec.dtype.itemsize, high * spec.dtype.itemsize

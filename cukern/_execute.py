"""Binds a plan to a library and a device, as a function that does only what each call must.

For `relu` of a CuPy array, that is:

    def run(operands, outs, value0):
        stream = current_stream()
        result0 = allocate(shape, strides, dtype)
        slots = (value0, result0.data.ptr)
        launch(stream, slots)
        return result0
"""

from collections.abc import Callable
from typing import Any

from cukern._arrays import library_of
from cukern._arrays.library import Library
from cukern._plan import Counted, Operation, Plan, Verified
from cukern._runtime import Device
from cukern._script import Script, listed

# `run(operands, outs, *values)`, with the value of each operand's slot and then of each out's.
Run = Callable[..., Any]


def bind_plan(
    operation: Operation,
    plan: Plan,
    library: Library,
    device: Device,
    current_stream: Callable[[], int],
    has_outs: bool,
) -> Run:
    """The plan's checks are left to the caller."""
    count, wait = len(operation.operands), plan.wait
    values = [f"value{slot}" for slot in range(count + has_outs * len(plan.results))]
    script = Script("operands", "outs", *values)
    add, hold = script.add, script.hold

    def allocate(counted: int = 0) -> list[str]:
        """Makes the results, of which the first few have the posted length."""
        for index, spec in enumerate(plan.results):
            function, strides, dtype = map(hold, library.allocator(spec))
            shape = f"(posted,) + {hold(spec.shape[1:])}" if index < counted else hold(spec.shape)
            add(f"result{index} = {function}({shape}, {strides}, {dtype})")
        return [library.address.format(result) for result in results]

    add(f"stream = {hold(current_stream)}()")
    if wait:
        refusal = f"waits for the GPU, which a graph cannot capture; pass {wait.avoided_by}"
        add(f"if stream and {hold(device.is_capturing)}(stream):")  # Stream 0 cannot be captured.
        add(f"    raise RuntimeError({hold(f'{operation.name} {refusal}')})")

    # Scratch returns to its library when the call ends, for later work on the same stream.
    slots = values[:count]
    for index, size in enumerate(plan.scratch):
        add(f"owner{index}, scratch{index} = {hold(library.scratch)}({hold(size)}, stream)")
        slots.append(f"scratch{index}")
    results = [f"outs[{i}]" if has_outs else f"result{i}" for i in range(len(plan.results))]
    addresses = values[count:] if has_outs or isinstance(wait, Counted) else allocate()
    if wait:
        add(f"mailbox = {hold(device.mailbox)}()")
        slots.append("mailbox.address")
    add(f"slots = {listed(slots + addresses)}")
    for launch in plan.launches:
        add(f"{hold(device.launcher(launch))}(stream, slots)")

    if isinstance(wait, Verified):
        add("if mailbox.wait(stream):")
        add(f"    raise {hold(_explain)}({hold(wait)}, operands)")
    elif wait:
        add("posted = mailbox.wait(stream)")
        addresses = allocate(wait.results)
        add(f"{hold(device.launcher(wait.finish))}(stream, slots + {listed(addresses)})")
    add(f"return {', '.join(results)}")
    return script.function()


def _explain(wait: Verified, operands: tuple[Any, ...]) -> Exception:
    return wait.explain(lambda slot: library_of(operands[slot]).to_numpy(operands[slot]))

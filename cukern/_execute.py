"""Writes a plan, for one library and device, as the lines that each call must run and no others.

They take `operands`, `outs` and the `value_names`. For `relu` of a tensor they come to:

    stream = current_stream(0)
    result0 = empty_strided((4096,), (1,), float32)
    address0 = result0.data_ptr()
    buffer, config, parameters = per_thread.buffers
    pack(buffer, 0, head, stream, tail, value0, address0)
    if status := launch_kernel(config, function, parameters, None): check((status,))
    return result0
"""

from functools import cache
from itertools import accumulate
from typing import Any

from cukern._arrays import library_of
from cukern._arrays.library import Library
from cukern._plan import Counted, Operation, Plan, Verified
from cukern._runtime import Device, write_launch
from cukern._script import Script

_SCRATCH_ALIGNMENT = 256  # That of an allocation of its own.


@cache
def value_names(count: int) -> tuple[str, ...]:
    """For the value of each operand's slot, and then of each out's."""
    return tuple([f"value{slot}" for slot in range(count)])


def write_plan(
    operation: Operation,
    plan: Plan,
    has_outs: bool,
    library: Library,
    device: Device,
    index: int | None,
) -> Script:
    """The plan's checks are left to the caller."""
    script, wait, count = Script(), plan.wait, len(operation.operands)
    add, hold = script.add, script.hold

    def allocate(counted: int = 0) -> list[str]:
        """Makes the results, of which the first few have the posted length."""
        for i, spec in enumerate(plan.results):
            shape = f"(posted,) + {hold(spec.shape[1:])}" if i < counted else hold(spec.shape)
            add(library.allocation(f"result{i}", shape, spec, hold))
            add(f"address{i} = {library.address(f'result{i}')}")
        return [f"address{i}" for i in range(len(plan.results))]

    add(f"stream = {library.stream(index, hold)}")
    if wait:
        refusal = f"{operation.name} waits for the GPU, which a graph cannot capture"
        add(f"if stream and {hold(device.is_capturing)}(stream):")  # Stream 0 cannot be captured.
        add(f"    raise RuntimeError({hold(f'{refusal}; pass {wait.avoided_by}')})")

    values = value_names(count + has_outs * len(plan.results))
    slots = [*values[:count]]
    # Scratch returns to its library when the call ends, for later work on the same stream.
    if plan.scratch:
        sizes = [size + -size % _SCRATCH_ALIGNMENT for size in plan.scratch]
        add(f"scratch = {library.scratch('owner', sum(sizes), hold)}")
        slots += ["scratch", *[f"scratch + {hold(start)}" for start in accumulate(sizes[:-1])]]
    addresses = [*values[count:]] if has_outs or isinstance(wait, Counted) else allocate()
    if wait:
        add(f"mailbox = {hold(device.mailbox)}()")
        slots += ["mailbox.address", *["mailbox.running"] * isinstance(wait, Counted)]
    device.expect((*plan.launches, wait.finish) if isinstance(wait, Counted) else plan.launches)
    for launch in plan.launches:
        write_launch(script, device.launcher(launch), slots + addresses)

    results = [f"outs[{i}]" if has_outs else f"result{i}" for i in range(len(plan.results))]
    ending = f"return {', '.join(results)}"
    if isinstance(wait, Verified):
        add(f"if mailbox.wait(stream): raise {hold(_explain)}({hold(wait)}, operands)")
    elif wait:
        add("posted = mailbox.wait(stream)")
        slots += allocate(wait.results)
        if wait.results == len(plan.results):
            add(f"if not posted: {ending}")
        write_launch(script, device.launcher(wait.finish), slots)
    add(ending)
    return script


def _explain(wait: Verified, operands: tuple[Any, ...]) -> Exception:
    return wait.explain(lambda slot: library_of(operands[slot]).to_numpy(operands[slot]))

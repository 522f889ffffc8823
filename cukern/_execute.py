"""Binds a plan to a library and a device, as a function that does only what each call must."""

from collections.abc import Callable, Sequence
from typing import Any

from cukern._arrays.library import Library
from cukern._dtypes import UINT8
from cukern._plan import Array, ArraySpec, Counted, Plan, Verified
from cukern._runtime import Device

# Takes the operands, their slots' values (which it extends) and the `out` arrays.
Run = Callable[[Sequence[Any], list[Any], Sequence[Array]], Any]


def bind_plan(
    name: str,
    plan: Plan,
    library: Library,
    device: Device,
    current_stream: Callable[[], int],
    to_numpy: Callable[[Array], Any],
    has_outs: bool,
) -> Run:
    """With `has_outs`, the values that the function takes end in the addresses of `out`."""
    checks, wait, address = plan.checks, plan.wait, library.address
    launchers = [device.launcher(launch) for launch in plan.launches]
    scratch = [library.allocator(ArraySpec(UINT8, (size,), (1,))) for size in plan.scratch]
    allocators = [library.allocator(spec) for spec in plan.results if not has_outs]

    if len(launchers) == len(allocators) == 1 and not scratch and not wait:
        (launch,), (allocate,) = launchers, allocators

        def run_one(operands: Sequence[Any], values: list[Any], outs: Sequence[Array]) -> Any:
            for check in checks:
                check(values)
            result = allocate()
            values.append(address(result))
            launch(current_stream(), values)
            return result

        return run_one

    finish = device.launcher(wait.finish) if isinstance(wait, Counted) else None

    def run(operands: Sequence[Any], values: list[Any], outs: Sequence[Array]) -> Any:
        for check in checks:
            check(values)
        stream = current_stream()
        if wait and device.is_capturing(stream):
            raise RuntimeError(
                f"{name} waits for the GPU, which a graph cannot capture; pass {wait.avoided_by}"
            )
        # Scratch returns to its library when this call ends, for later work on the same stream.
        held = [allocate() for allocate in scratch] if scratch else ()
        results = outs if has_outs or finish else [allocate() for allocate in allocators]
        if held or wait:
            mailbox = device.mailbox() if wait else None
            extra = [*map(address, held), *([mailbox.address] if mailbox else ())]
            values[len(operands) : len(operands)] = extra
        if not has_outs:
            values += map(address, results)
        for launch in launchers:
            launch(stream, values)

        if wait and mailbox:
            posted = mailbox.wait(stream)
            if isinstance(wait, Verified):
                if posted:
                    raise wait.explain(lambda slot: to_numpy(operands[slot]))
            elif finish:
                first = plan.results[0]
                counted = ArraySpec(first.dtype, (posted, *first.shape[1:]), first.strides)
                allocate = library.allocator(counted)
                results = [allocate() for _ in range(wait.results)]
                results += [allocate() for allocate in allocators[wait.results :]]
                finish(stream, [*values, *map(address, results)])
        return results[0] if len(results) == 1 else tuple(results)

    return run

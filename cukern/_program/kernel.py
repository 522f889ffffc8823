"""The frame of every kernel's source: its parameters and its entry point."""

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cukern._plan import Kernel


class Slot(NamedTuple):
    declaration: str
    format: str = "Q"


def unread(slot: int) -> Slot:
    return Slot(f"uint64 unread{slot}", "?7x")  # "?" takes any object.


def cuda_bool(flag: bool) -> str:
    return "true" if flag else "false"


def make_kernel(
    name: str,
    *,
    headers: Iterable[str],
    bits: int,
    types: Sequence[str] = (),
    layout: Sequence[str],
    slots: Sequence[Slot],
    bounds: str,
    body: Sequence[str],
) -> Kernel:
    """A kernel whose `body` finds the `layout` fields and the `slots` in the struct `p`."""
    first, *rest = (slot.declaration for slot in slots)
    fields = [*layout, f"alignas(16) {first}", *rest]
    lines = [
        f"namespace cukern {{ using Index = {'int' if bits == 32 else 'long long'}; }}",
        *(f'#include "{header}"' for header in dict.fromkeys(headers)),
        "",
        "namespace cukern {",
        "",
        *types,
        "",
        "struct Parameters {",
        *(f"  {field};" for field in fields),
        "};",
        "",
        f'extern "C" __global__ void __launch_bounds__({bounds})',
        f"    cukern_{name}(const __grid_constant__ Parameters p) {{",
        "  await_previous_kernel();",
        *(f"  {line}" for line in body),
        "}",
        "",
        "}  // namespace cukern",
        "",
    ]
    return Kernel(f"cukern_{name}", "\n".join(lines), "".join(slot.format for slot in slots))


def pack_layout(fields: Sequence[int], bits: int) -> bytes:
    """`Index` fields as bytes, padded to the alignment of what follows them."""
    packed = struct.pack(f"={len(fields)}{'i' if bits == 32 else 'q'}", *fields)
    return packed + bytes(-len(packed) % 16)

"""Plans for the pad skeleton."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from cukern import _layout
from cukern._layout import PACK_BYTES, ceil_div, divisor, memory_order, shape_fields
from cukern._plan import ArraySpec, Call, Kernel, Launch, Plan
from cukern._program.kernel import Slot, cuda_bool, make_kernel, pack_layout
from cukern._skeletons.operands import index_bits, result_specs, strides_in

_THREADS = 256
_BLOCK_BYTES = _THREADS * 2 * PACK_BYTES


class _Axis(NamedTuple):
    length: int
    before: int
    after: int
    stride: int
    result_stride: int
    number: int  # The user's.

    @property
    def is_padded(self) -> bool:
        return self.before + self.after > 0

    @property
    def extent(self) -> int:
        return self.before + self.length + self.after


def plan_pad(
    call: Call,
    array: ArraySpec,
    mode: str,
    widths: Sequence[tuple[int, int]],
    constants: Sequence[bytes],
) -> Plan:
    """`constants` has, for each axis, the bytes of the value before it and the value after it."""
    shape = tuple([before + n + after for n, (before, after) in zip(array.shape, widths)])
    order = memory_order(len(shape), strides_in(shape, call.outs or [array]))
    (result,) = result_specs(call.outs, [(array.dtype, shape)], order)
    if 0 in shape:
        return Plan((result,))

    itemsize = array.dtype.itemsize
    strides, result_strides = strides_in(shape, [array, result])
    axes = _merged(
        [
            _Axis(array.shape[i], *widths[i], strides[i], result_strides[i], i)
            for i in order
            if shape[i] > 1 or array.shape[i] == 0
        ]
    )
    extents = tuple([axis.extent for axis in axes])
    first = axes[0]
    # An unpadded innermost axis, such as an image's channels, lengthens the next one's runs.
    joined = len(axes) > 1 and not first.is_padded and axes[1].stride == first.stride * first.length
    last, unit = (axes[1], first.length) if joined else (first, 1)

    bits = index_bits(max(prod(shape), 3 * max(extents)), [array, result])  # `phase` needs room.
    fields = shape_fields(extents, bits)
    for axis in axes:
        period = {"reflect": max(2 * axis.length - 2, 1), "symmetric": 2 * axis.length}.get(
            mode, axis.length
        )
        phase = -axis.before % max(period, 1)
        fields += (axis.before, axis.length, phase, *divisor(period, bits), axis.number)
    steps = tuple([axis.result_stride for axis in axes])
    fields += tuple([axis.stride for axis in axes]) + steps
    fields += (last.before * unit, (last.before + last.length) * unit, last.extent * unit)
    values = b"".join([constants[a.number] if a.is_padded else bytes(2 * itemsize) for a in axes])
    layout = pack_layout(fields, bits) + values + bytes(-len(values) % 16)

    dense = steps[0] == 1 and _layout.is_linear(extents, steps) and result.is_aligned()
    kernel = _kernel(
        itemsize,
        mode,
        tuple([axis.is_padded for axis in axes]),
        joined,
        {1: "Shifted", -1: "Reversed"}.get(first.stride, "Strided"),
        dense,
        dense and last.is_padded and _is_short(last.extent * unit, itemsize, len(axes)),
        bits,
    )
    blocks = ceil_div(prod(shape) * itemsize, _BLOCK_BYTES)
    return Plan((result,), (Launch(kernel, layout, blocks, _THREADS),))


def _is_short(row: int, itemsize: int, rank: int) -> bool:
    """Whether a row's borders would take longer than finding each of its elements does."""
    keeps_up_with_memory = itemsize >= 4 or (itemsize == 2 and rank <= 2)
    return row * itemsize <= (16 if keeps_up_with_memory else 2) * PACK_BYTES


def _merged(axes: Sequence[_Axis]) -> list[_Axis]:
    """Joins neighbouring axes that are not padded, where the strides allow."""
    merged: list[_Axis] = []
    for axis in axes:
        inner = merged[-1] if merged else None
        if (
            inner is not None
            and not (inner.is_padded or axis.is_padded)
            and axis.stride == inner.stride * inner.length
            and axis.result_stride == inner.result_stride * inner.length
        ):
            merged[-1] = inner._replace(length=inner.length * axis.length)
        else:
            merged.append(axis)
    return merged or [_Axis(1, 0, 0, 1, 1, 0)]


@lru_cache(maxsize=256)
def _kernel(
    itemsize: int,
    mode: str,
    padded: tuple[bool, ...],
    joined: bool,
    access: str,
    dense: bool,
    gathers: bool,
    bits: int,
) -> Kernel:
    mask = sum(flag << axis for axis, flag in enumerate(padded))
    arguments = f"T, PadMode::k{mode.title()}, {len(padded)}, {mask:#b}u, {1 + joined}"
    return make_kernel(
        "pad",
        headers=["skeletons/pad.cuh"],
        bits=bits,
        types=[f"using T = Unsigned<{itemsize}>;"],
        layout=[f"Padding<{arguments}, Access::k{access}, {cuda_bool(dense)}> padding"],
        slots=[Slot("const T* input"), Slot("T* result")],
        bounds=f"{_THREADS}",
        body=[f"p.padding.{'gather' if gathers else 'move'}_packs(p.input, p.result);"],
    )

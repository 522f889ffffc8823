"""Plans for the gradient of `pad`, in the modes that copy elements."""

from collections.abc import Sequence
from math import prod

from cukern._layout import ceil_div, divisor, memory_order, shape_fields
from cukern._plan import ArraySpec, Launch, Plan
from cukern._program.kernel import Slot, make_kernel, pack_layout
from cukern._skeletons.operands import index_bits, result_specs, strides_in

_THREADS = 256
_ELEMENTS = 8  # For each thread.


def plan_pad_backward(gradient: ArraySpec, mode: str, widths: Sequence[tuple[int, int]]) -> Plan:
    shape = tuple([extent - sum(pair) for extent, pair in zip(gradient.shape, widths)])
    order = memory_order(len(shape), strides_in(gradient.shape, [gradient]))
    results = result_specs((), [(gradient.dtype, shape)], order)
    if 0 in shape:
        return Plan(results)

    axes = [axis for axis in order if gradient.shape[axis] > 1]
    each_block = _THREADS * _ELEMENTS
    bits = index_bits(max(prod(shape) + each_block, 3 * max(gradient.shape)), [gradient, *results])
    fields = shape_fields(tuple([shape[axis] for axis in axes]), bits)
    for axis in axes:
        (before, after), length = widths[axis], shape[axis]
        # How far from each end the elements have copies, and how far apart the repeats lie.
        head, tail, period = {
            "edge": (1, 1, 1),
            "wrap": (after, before, length),
            "symmetric": (before, after, 2 * length),
            "reflect": (before + 1, after + 1, 2 * length - 2),
        }[mode]
        fields += (before, length, gradient.shape[axis], head, length - tail)
        fields += divisor(period, bits)
    fields += tuple([gradient.strides[axis] for axis in axes])
    fields += (sum([widths[axis][0] * gradient.strides[axis] for axis in axes]),)

    padded = sum([any(widths[axis]) << i for i, axis in enumerate(axes)])
    real = gradient.dtype.cuda
    arguments = f"{real}, PadMode::k{mode.title()}, {len(axes)}, {padded:#b}u, {_ELEMENTS}"
    kernel = make_kernel(
        "pad_backward",
        headers=["skeletons/pad_backward.cuh"],
        bits=bits,
        layout=[f"Unpadding<{arguments}> unpadding"],
        slots=[Slot(f"const Bits<{real}>* gradient"), Slot(f"Bits<{real}>* result")],
        bounds=f"{_THREADS}",
        body=["p.unpadding(p.gradient, p.result);"],
    )
    blocks = ceil_div(prod(shape), each_block)
    return Plan(results, (Launch(kernel, pack_layout(fields, bits), blocks, _THREADS),))

"""What all skeletons do with their arrays: broadcast them, lay out results, choose accesses."""

from collections.abc import Iterable, Sequence

from cukern import _layout
from cukern._dtypes import DType
from cukern._layout import PACK_BYTES, Ints
from cukern._plan import ArraySpec, Call
from cukern._program.codegen import Mode


def array_operand(call: Call, slot: int) -> ArraySpec:
    spec = call.operands[slot]
    if not isinstance(spec, ArraySpec):
        given = "None" if spec is None else "a scalar"
        raise TypeError(f"{call.operation.operands[slot]} is {given}; expected an array")
    return spec


def broadcast(call: Call, slots: Iterable[int]) -> Ints:
    """The shape that the arrays in `slots` broadcast to."""
    shapes = {slot: array_operand(call, slot).shape for slot in slots}
    shape = _layout.broadcast_shapes(list(shapes.values()))
    if shape is None:
        given = ", ".join(f"{call.operation.operands[slot]} {s}" for slot, s in shapes.items())
        raise ValueError(f"these shapes do not broadcast together: {given}")
    return shape


def strides_in(shape: Ints, arrays: Iterable[ArraySpec]) -> list[Ints]:
    return [_layout.broadcast_strides(a.shape, a.strides, len(shape)) for a in arrays]


def result_specs(
    outs: Sequence[ArraySpec], wanted: Sequence[tuple[DType, Ints]], order: Sequence[int]
) -> tuple[ArraySpec, ...]:
    """New arrays of the `wanted` dtypes and shapes, or `outs` if there are any and they match."""
    if not outs:
        return tuple([ArraySpec(d, s, _layout.dense_strides(s, order)) for d, s in wanted])
    if len(outs) != len(wanted):
        expected = "one array" if len(wanted) == 1 else f"a tuple of {len(wanted)}"
        raise TypeError(f"out has {len(outs)} array(s); expected {expected}")
    for index, (out, (dtype, shape)) in enumerate(zip(outs, wanted)):
        name = "out" if len(outs) == 1 else f"out[{index}]"
        if out.dtype is not dtype:
            raise TypeError(f"{name} has dtype {out.dtype}; expected {dtype}, as the result has")
        if out.shape != shape:
            raise ValueError(f"{name} has shape {out.shape}; expected {shape}, as the result has")
    return tuple(outs)


def index_bits(size: int, arrays: Iterable[ArraySpec]) -> int:
    return _layout.index_bits(size, *[array.span_bytes for array in arrays])


def mode_of(array: ArraySpec, lanes: int, extents: Ints, packed: Ints, outer: Ints = ()) -> Mode:
    """The widest access to packs of `lanes` along axes of `extents`, which have strides `packed`.

    `outer` has the array's other strides.
    """
    linear = len(extents) == 1 or _layout.is_linear(extents, packed)
    route = "Linear" if linear else "Unravelled"
    if packed[0] == 1 or extents == (1,):
        chunk = min(lanes * array.dtype.itemsize, PACK_BYTES)
        whole = linear or extents[0] % lanes == 0
        aligned = whole and array.is_aligned(chunk, outer if linear else packed[1:] + outer)
        return Mode("Aligned" if aligned else "Shifted", route)
    if packed[0] == 0:
        return Mode("Uniform", route)
    return Mode("Reversed" if packed[0] == -1 and lanes > 1 else "Strided", route)

"""Arithmetic on shapes and strides. Strides count elements."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

Ints = tuple[int, ...]
Merged = tuple[Ints, list[Ints]]  # The extents of some axes, and each array's strides along them.

MOST_AXES = 32
PACK_BYTES = 16  # The widest access that a thread can make.
WARP = 32

# 32-bit indices stop short of 2^31, to leave room for the threads past the end of the last block.
_NARROW_LIMIT = 2**31 - 2**22


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_pow2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def broadcast_shapes(shapes: Sequence[Ints]) -> Ints | None:
    """The shape that `shapes` broadcast to, if there is one."""
    result: Ints = ()
    for shape in shapes:
        if len(shape) > len(result):
            result, shape = shape, result
        lead = len(result) - len(shape)
        if result[lead:] != shape:
            pairs = list(zip(result[lead:], shape))
            if any(a != b and a != 1 and b != 1 for a, b in pairs):
                return None
            result = result[:lead] + tuple(b if a == 1 else a for a, b in pairs)
    return result


def broadcast_strides(shape: Ints, strides: Ints, rank: int) -> Ints:
    """The strides of an array when broadcast to `rank` axes."""
    if 1 in shape:
        strides = tuple([0 if extent == 1 else step for extent, step in zip(shape, strides)])
    return (0,) * (rank - len(shape)) + strides


def memory_order(rank: int, arrays: Sequence[Ints]) -> list[int]:
    """The axes from innermost to outermost, by the strides of `arrays`.

    As in NumPy's order "K", a stride of 0 has no say, and C order wins a disagreement.
    """
    order: list[int] = []
    for axis in range(rank - 1, -1, -1):
        place = len(order)
        for index in range(len(order) - 1, -1, -1):
            other = order[index]
            votes = [abs(s[axis]) < abs(s[other]) for s in arrays if s[axis] and s[other]]
            if not all(votes):
                break
            if votes:
                place = index
        order.insert(place, axis)
    return order


def dense_strides(shape: Ints, order: Sequence[int] | None = None) -> Ints:
    """The strides of a gapless array whose axes lie in `order`, innermost first; by default C's."""
    strides = [0] * len(shape)
    step = 1
    for axis in range(len(shape) - 1, -1, -1) if order is None else order:
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


def merge_axes(axes: Sequence[int], shape: Ints, arrays: Sequence[Ints]) -> Merged:
    """Walks `axes`, innermost first, as the fewest axes that `arrays` allow, and at least one."""
    extents: list[int] = []
    kept: list[int] = []
    for axis in axes:
        if shape[axis] == 1:
            continue
        if kept and all(s[axis] == s[kept[-1]] * extents[-1] for s in arrays):
            extents[-1] *= shape[axis]
        else:
            extents.append(shape[axis])
            kept.append(axis)
    if not kept:
        return (1,), [(0,)] * len(arrays)
    return tuple(extents), [tuple([s[axis] for axis in kept]) for s in arrays]


def is_linear(extents: Ints, strides: Ints) -> bool:
    """Whether one stride walks all these axes, which are listed innermost first."""
    return all(strides[i] == strides[i - 1] * extents[i - 1] for i in range(1, len(extents)))


def span(shape: Ints, strides: Ints) -> tuple[int, int]:
    """The lowest offset of an array's elements, and the one past the highest."""
    if 0 in shape:
        return 0, 0
    low, high = 0, 1
    for extent, step in zip(shape, strides):
        if step < 0:
            low += (extent - 1) * step
        else:
            high += (extent - 1) * step
    return low, high


def index_bits(*magnitudes: int) -> int:
    """The width of an index that holds all these counts and byte spans."""
    return 32 if max(magnitudes) < _NARROW_LIMIT else 64


@lru_cache(maxsize=1024)
def divisor(value: int, bits: int) -> Ints:
    """The fields of a `Divisor` in shape.cuh, by Granlund and Montgomery's round-up method."""
    value = max(value, 1)
    shift = (value - 1).bit_length()
    multiplier = (((1 << shift) - value) << bits) // value + 1
    return value, multiplier - (multiplier >> (bits - 1) << bits), shift  # Index is signed.


def shape_fields(extents: Ints, bits: int) -> Ints:
    """The fields of a `Shape` in shape.cuh."""
    fields: Ints = (prod(extents),)
    for extent in extents:
        fields += divisor(extent, bits)
    return fields

"""Whether arrays share memory, told from their addresses and layouts alone."""

from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from cukern._layout import broadcast_strides
from cukern._plan import ArraySpec

# The exact answer is a knapsack problem. Layouts that take longer than this count as overlapping.
_MOST_WORK = 100_000
_BASE = 1 << 60


def _phantom(spec: ArraySpec, offset: int) -> np.ndarray[Any, Any]:
    """An array with this layout at an address that is never read."""
    size = spec.dtype.itemsize
    interface = {
        "version": 3,
        "data": (_BASE + offset, True),
        "typestr": f"|V{size}",
        "shape": spec.shape,
        "strides": tuple(step * size for step in spec.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share(a: np.ndarray[Any, Any], b: np.ndarray[Any, Any]) -> bool:
    try:
        return np.shares_memory(a, b, max_work=_MOST_WORK)  # type: ignore[arg-type,unused-ignore]
    except np.exceptions.TooHardError:
        return True


@lru_cache(maxsize=1024)
def overlaps(a: ArraySpec, b: ArraySpec, distance: int) -> bool:
    """Whether `a` has a byte in common with a `b` that starts `distance` bytes after it."""
    return _share(_phantom(a, 0), _phantom(b, distance))


def overlaps_itself(spec: ArraySpec) -> bool:
    """Two elements that coincide differ first along some axis, where one can move to the start."""
    array = _phantom(spec, 0)
    for _ in range(array.ndim if array.size else 0):
        if _share(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False


def same_layout(a: ArraySpec, b: ArraySpec) -> bool:
    """Whether two arrays at one address would be the same elements in the same places."""
    rank = max(len(a.shape), len(b.shape))
    forms = [
        (s.dtype.itemsize, (1,) * (rank - len(s.shape)) + s.shape, broadcast_strides(*s[1:3], rank))
        for s in (a, b)
    ]
    return forms[0] == forms[1]

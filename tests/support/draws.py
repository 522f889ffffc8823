"""Sources of the choices that make up a call: the plain ones, or random ones."""

import random as stdlib_random
from math import prod

import numpy as np
from hypothesis import strategies as st

from tests.support.arrays import laid_out, random, special_values


class Plain:
    """Takes the first of any choices, and gives arrays of one shape and layout."""

    def __init__(self, shape=(70, 96), lay=np.array):
        self._shape, self.lay, self.rng = shape, lay, np.random.default_rng(0)

    def fixed(self, choices):
        return choices[0]

    free = fixed

    def shape(self, least_rank=0, most=None):
        return self._shape

    def rows(self, any_axes=False):
        """A shape, and the axes along which its rows lie."""
        return self._shape, (-1,)

    def partner(self, shape):
        """A shape that broadcasts to `shape`."""
        return tuple(self.fixed([n, n, n, 1]) for n in shape[self.fixed([0, 0, 0, 1, 2]) :])

    def values(self, shape, dtype):
        """Random values, of which some share is special."""
        special = self.rng.random(shape) < self.free([0, 0.001, 0.05, 0.9])
        specials = self.rng.choice(special_values(dtype), shape)
        return np.where(special, specials, random(self.rng, shape, dtype)).astype(dtype)

    def array(self, values):
        """An input."""
        return self.lay(values)


class Drawn(Plain):
    """Random choices of two kinds, because a kernel costs as much to compile as 100 calls to check.

    `fixed` choices are those that select a kernel: dtypes, rank, the order of axes, alignment.
    They follow from `form`, so every example of one test repeats them. Hypothesis makes the `free`
    choices: extents, strides, offsets, scalars and data. No fixed choice may hang on a free one.
    """

    def __init__(self, form, data):
        self._form, self._data = stdlib_random.Random(form), data
        self.rng = np.random.default_rng(self.free(range(2**32)))

    def fixed(self, choices):
        return choices[int(self._form.random() * len(choices))]

    def free(self, choices):
        return choices[self._data.draw(st.integers(0, len(choices) - 1))]

    def shape(self, least_rank=0, most=12_000):
        rank = self.fixed([1, 2, 3, 4] * 5 + [2, 2, 3, 5, least_rank])
        return self._extents(rank, most)

    def rows(self, any_axes=False):
        if any_axes and self.fixed([False, False, True]):
            rank = self.fixed([2, 3, 4])
            axes = [axis for axis in range(rank) if self.fixed([False, True])] or [0]
            return self._extents(rank, 30_000, frozen=axes), tuple(axes)
        width = int(2 ** self._form.uniform(0, 16.5))
        width += -width % self.fixed([1, 1, 2, 16, 16])
        outer = self._extents(
            self.fixed([0, 1, 1, 1, 2, 2] if width < 5000 else [0, 1]), 30_000 // width
        )
        return (*outer, width + 16 * self.free(range(width // 512 + 1))), (-1,)

    def array(self, values):
        stretched = [self.fixed([False] * 14 + [True]) for _ in values.shape]
        kept = values[(*(slice(1 if flag else None) for flag in stretched), ...)]
        return np.broadcast_to(self.lay(kept), values.shape)

    def lay(self, values):
        axes = range(values.ndim)
        if self.fixed([False, False, True]):
            return laid_out(values)
        order = self.fixed([axes, self._form.sample(axes, len(axes))])
        steps = [self.fixed([1, 1, 1, 1, -1, self.free([2, 3, -2, -3])]) for _ in axes]
        gap, offset = (
            self.fixed([0, 16 * self.free(range(1, 4)), self.free(range(1, 32, 2))]) for _ in "go"
        )
        return laid_out(values, order=order, steps=steps, gap=gap, offset=offset)

    def _extents(self, rank, most, frozen=()):
        """About `most` elements or fewer. An extent keeps its power of two, for alignment."""
        extents = [
            self.fixed([1, 2, 3, 4, 7, 8] if most > 8**rank else [1, 2, 3]) for _ in range(rank)
        ]
        growing = self._form.sample(range(rank), min(rank, self.fixed([1, 2, 2])))
        others = prod(n for axis, n in enumerate(extents) if axis not in growing)
        for axis in growing:
            room = int((most / others) ** (1 / len(growing)))
            unit = self.fixed([1, 1, 2, 4, 16, 16])
            step = min(2 * unit, 16)
            choose = self.fixed if axis in frozen else self.free
            extents[axis] = choose(
                range(16 + unit % 16, room + 1, step) or range(3, max(room, 3) + 1, 2)
            )
        if growing and growing[0] not in frozen and self.free(range(40)) == 23:
            extents[growing[0]] = 0
        return tuple(extents)

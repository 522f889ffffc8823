"""A pytest plugin for compute-sanitizer, which cannot see the edges of arrays in a memory pool."""

import cupy

from cukern._layout import PACK_BYTES


def allocate(size):
    """Memory of its own, up to the end of the last pack: a kernel may read all of that."""
    slack = -size % PACK_BYTES
    pointer = cupy.cuda.MemoryPointer(cupy.cuda.Memory(size + slack), 0)
    if slack:
        (pointer + size).memset(0xFF, slack)
    return pointer


def pytest_sessionstart():
    cupy.cuda.set_allocator(allocate)

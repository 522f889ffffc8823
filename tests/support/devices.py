"""Where the tests' arrays live: on a GPU if there is one, and otherwise on the simulator."""

import ctypes
import mmap

import numpy as np

from cukern._layout import PACK_BYTES, span

POISON = 0xFF  # As a float of any width, NaN.

_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def guarded_bytes(size):
    """Poisoned whole packs that end at an inaccessible page, and start within a page of one."""
    size += -size % PACK_BYTES
    pages = -(-size // mmap.PAGESIZE) + 2
    memory = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), np.uint8)
    memory[:] = POISON
    for guard in (memory, memory[-mmap.PAGESIZE :]):
        assert _libc.mprotect(guard.ctypes.data, mmap.PAGESIZE, 0) == 0
    return memory[-mmap.PAGESIZE - size : -mmap.PAGESIZE]


def poison_cupy_allocations():
    """Otherwise the pool could hand a kernel the right answer, left by an earlier call."""
    import cupy

    pool = cupy.get_default_memory_pool()

    def allocate(size):
        pointer = pool.malloc(size)
        if size:
            pointer.memset_async(POISON, size)
        return pointer

    cupy.cuda.set_allocator(allocate)


def _image(array):
    """The array in guarded memory with its strides and misalignment, and its offset there."""
    low, high = span(array.shape, array.strides)
    offset = (array.ctypes.data + low) % PACK_BYTES - low
    memory = guarded_bytes(offset + high - 1 + array.itemsize)
    image = np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
    image[...] = array
    return image, memory, offset


def assert_gaps_untouched(fetched):
    """The bytes between the elements of an array that was `put` are still poison. Spoils it."""
    if fetched.size:
        fetched.view(f"V{fetched.itemsize}")[...] = bytes([POISON]) * fetched.itemsize
        low, high = np.lib.array_utils.byte_bounds(fetched)
        assert ctypes.string_at(low, high - low).count(POISON) == high - low


class Simulator:
    name = "the CPU simulator"
    is_gpu = False
    xp = np

    def put(self, array):
        """A device array with the same values, strides and misalignment."""
        array = np.asarray(array)
        return _image(array)[0] if array.size else array.copy()

    def get(self, array):
        assert isinstance(array, np.ndarray)
        return array


class Gpu:
    is_gpu = True

    def __init__(self):
        import cupy

        self.xp = cupy
        self.name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()

    def put(self, array):
        array = np.asarray(array)
        if not array.size:
            return self.xp.ndarray(array.shape, array.dtype)
        _, memory, offset = _image(array)
        start = self.xp.asarray(memory).data + offset
        return self.xp.ndarray(array.shape, array.dtype, start, array.strides)

    def get(self, array):
        """Copies bytes, because CuPy would compile a kernel to gather a strided array."""
        assert isinstance(array, self.xp.ndarray)
        if not array.size:
            return np.empty(array.shape, array.dtype)
        low, high = span(array.shape, array.strides)
        memory = self.xp.ndarray((high - low - 1 + array.itemsize,), np.uint8, array.data + low)
        return np.ndarray(array.shape, array.dtype, memory.get(), -low, array.strides)

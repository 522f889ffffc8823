"""Arrays whose sizes or offsets do not fit in 32 bits.

A large array repeats a block of rows, so its result must repeat the block's. The block's height is
a prime: an offset that wraps around lands on a different row.
"""

import fcntl

import numpy as np
import pytest

import cukern as ck
from tests.support.families import FAMILIES, sample

HEIGHT, WIDTH = 2**20 + 1, 4096
PERIOD = 251
MOST_BYTES = 27 << 30  # That one test holds.
CHUNK = 2**28

pytestmark = pytest.mark.usefixtures("room")


@pytest.fixture
def room(device, tmp_path_factory):
    """On a GPU, which pytest-xdist's workers share, one of these tests runs at a time."""
    if not device.is_gpu:
        yield
        return
    cuda = device.xp.cuda
    if cuda.Device().mem_info[1] < MOST_BYTES:
        pytest.skip(f"needs a GPU with {MOST_BYTES >> 30} GiB")
    pool = cuda.MemoryPool()
    with open(tmp_path_factory.getbasetemp().parent / "cukern-large.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with cuda.using_allocator(pool.malloc):
            yield
        pool.free_all_blocks()


def repeated(device, block):
    repeats = (-(-HEIGHT // len(block)), *[1] * (block.ndim - 1))
    return device.xp.tile(device.put(block), repeats)[:HEIGHT]


def assert_repeats(device, actual, block):
    """Compares every byte, on the device."""
    assert (actual.shape, actual.dtype) == ((HEIGHT, *block.shape[1:]), block.dtype)
    np.testing.assert_array_equal(device.get(actual[: len(block)]), block)
    octets = actual.reshape(-1).view(np.uint8)
    earlier, later = octets[: -block.nbytes], octets[block.nbytes :]
    for start in range(0, len(later), CHUNK):
        assert (earlier[start : start + CHUNK] == later[start : start + CHUNK]).all(), start


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["norm", "activation", "pad", "count", "bitwise"])
def test_rows_past_2_to_the_32_elements_are_as_when_alone(device, rng, family):
    block, _ = sample(rng, PERIOD, WIDTH)

    actual = FAMILIES[family](repeated(device, block), None)

    assert_repeats(device, actual, device.get(FAMILIES[family](device.put(block), None)))


@pytest.mark.gpu
def test_both_results_of_a_residual_norm_pass_2_to_the_32_elements(device, rng):
    block, _ = sample(rng, PERIOD, WIDTH)
    residual = device.put(block[0])

    results = ck.add_rms_norm(repeated(device, block), residual)

    for actual, alone in zip(results, ck.add_rms_norm(device.put(block), residual)):
        assert_repeats(device, actual, device.get(alone))


@pytest.mark.gpu
def test_an_embedding_table_and_result_pass_2_to_the_32_elements(device, rng):
    block, _ = sample(rng, PERIOD, WIDTH)
    ids = np.append(rng.integers(0, HEIGHT, PERIOD - 1), HEIGHT - 1).astype(np.int32)

    actual = ck.embedding_layer_norm(repeated(device, block), repeated(device, ids))

    alone = ck.embedding_layer_norm(device.put(block), device.put(ids % PERIOD))
    assert_repeats(device, actual, device.get(alone))


@pytest.mark.gpu
def test_one_row_may_pass_2_to_the_32_elements(device, rng):
    signs = rng.choice(np.float16([-1, 1]), (PERIOD, WIDTH))

    actual = ck.rms_norm(repeated(device, 3 * signs).reshape(-1))

    assert_repeats(device, actual.reshape(HEIGHT, WIDTH), signs)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2**31 + 8, 2**32 + 8])
def test_a_search_finds_the_last_element(device, size):
    x = device.xp.zeros(size, bool)
    x[-1:] = True

    assert device.get(ck.nonzero(x)[0]).tolist() == [size - 1]
    assert device.get(ck.argwhere(x.reshape(-1, 8))).tolist() == [[size // 8 - 1, 7]]
    assert device.get(ck.flatnonzero(x, size=2)).tolist() == [size - 1, -1]


@pytest.mark.gpu
def test_a_count_passes_2_to_the_32(device):
    x = device.xp.ones(HEIGHT * WIDTH, bool)

    assert device.get(ck.count_nonzero(x)) == x.size
    assert device.get(ck.flatnonzero(x, size=1, return_count=True)[1]) == x.size


@pytest.mark.gpu
def test_a_search_returns_more_than_2_to_the_31_indices(device):
    size = HEIGHT * WIDTH // 2

    found = ck.flatnonzero(device.xp.ones(size, bool), dtype=np.uint32)

    assert found.shape == (size,)
    for start in (0, size // 2 - WIDTH, size - 2 * WIDTH):
        stop = start + 2 * WIDTH
        np.testing.assert_array_equal(device.get(found[start:stop]), np.arange(start, stop))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_small_view_whose_strides_span_over_4_gib_is_as_its_copy(device, rng, family):
    x, ids = sample(rng, 3)
    # Of the host's memory this takes only the three pages that are written.
    view = device.xp.empty((3, 2**30 + 64), np.float16)[:, -x.shape[1] :]
    for index, row in enumerate(x):
        view[index] = device.put(row)

    actual = FAMILIES[family](view, device.put(ids))

    expected = FAMILIES[family](device.put(x), device.put(ids))
    np.testing.assert_array_equal(device.get(actual), device.get(expected))

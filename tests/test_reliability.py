"""Threads, streams and running out of memory."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cukern as ck
from tests.support.families import FAMILIES, sample
from tests.support.processes import run_python

THREADS = 8


def test_the_first_calls_of_a_process_may_come_from_new_threads_at_once(tmp_path):
    script = """
        import threading
        from concurrent.futures import ThreadPoolExecutor

        start = threading.Barrier(4)

        def work(dtype):
            x = np.arange(100, dtype=dtype)
            start.wait()
            return int(ck.count_nonzero(x))

        with ThreadPoolExecutor(4) as pool:
            print(*pool.map(work, ["i1", "i2", "i4", "i8"]))
    """

    assert run_python(script, CUKERN_CACHE_DIR=tmp_path) == "99 99 99 99"


def test_a_new_thread_may_launch_before_it_makes_any_other_cuda_call(device):
    x, out = device.put(np.arange(100)), device.put(np.zeros(100, int))
    ck.invert(x, out=device.put(np.zeros(100, int)))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(ck.invert, x, out=out).result()

    np.testing.assert_array_equal(device.get(out), ~np.arange(100))


def test_threads_on_their_own_streams_agree_with_one_thread(device, rng):
    # Pairs of threads have the same shape and so share a plan, but no two have the same values.
    inputs = [sample(rng, 5 + 7 * (thread // 2)) for thread in range(THREADS)]
    start = threading.Barrier(THREADS, timeout=60)

    def work(arrays, rounds):
        arrays = [device.put(array) for array in arrays]
        results = [[call(*arrays) for call in FAMILIES.values()] for _ in range(rounds)]
        return [[device.get(result).tobytes() for result in each] for each in results]

    def work_on_own_stream(arrays):
        start.wait()
        with (
            device.xp.cuda.Stream(non_blocking=True) if device.is_gpu else contextlib.nullcontext()
        ):
            return work(arrays, 50 if device.is_gpu else 3)

    with ThreadPoolExecutor(THREADS) as pool:
        together = list(pool.map(work_on_own_stream, inputs))

    for arrays, rounds in zip(inputs, together):
        (alone,) = work(arrays, 1)
        assert all(each == alone for each in rounds)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_the_next_call_works_after_running_out_of_memory(device, rng, family):
    """The limit rises in steps, so that each of a call's allocations in turn is the one to fail."""
    cuda = device.xp.cuda
    arrays = [device.put(array) for array in sample(rng, 300)]
    expected = device.get(FAMILIES[family](*arrays))
    pool, failures, result = cuda.MemoryPool(), 0, None

    with cuda.using_allocator(pool.malloc):
        while result is None:
            pool.set_limit(size=2**failures)
            try:
                result = FAMILIES[family](*arrays)
            except cuda.memory.OutOfMemoryError:
                failures += 1

    assert failures > 0
    np.testing.assert_array_equal(device.get(result), expected)
    del result
    assert pool.used_bytes() == 0

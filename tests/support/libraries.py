"""CuPy and PyTorch behind one interface, for tests of their streams and graphs."""

from contextlib import contextmanager

import numpy as np
import torch

from tests.support import devices
from tests.support.interop import BFLOAT16

_BUSY_CYCLES = 2 * 10**8  # About a tenth of a second.
_SPIN = """
extern "C" __global__ void spin(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {}
}
"""


def to_tensor(array):
    """A CPU tensor with a copy of the array."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16)
    return torch.from_numpy(array.copy())


def from_tensor(tensor):
    assert type(tensor) is torch.Tensor
    if tensor.dtype is torch.bfloat16:
        return tensor.cpu().view(torch.int16).numpy().view(BFLOAT16)
    return tensor.cpu().numpy()


class CuPy(devices.Gpu):
    def __init__(self):
        super().__init__()
        self._spin = self.xp.RawKernel(_SPIN, "spin")
        self._spin.compile()

    def assign(self, target, source):
        target.data.copy_from_device_async(source.data, source.nbytes)

    def keep_busy(self):
        self._spin((1,), (1,), (np.int64(_BUSY_CYCLES),))

    def is_busy(self):
        return not self.xp.cuda.get_current_stream().done

    @contextmanager
    def side_stream(self):
        self.xp.cuda.runtime.deviceSynchronize()
        with self.xp.cuda.Stream(non_blocking=True) as stream:
            yield stream.ptr
        stream.synchronize()

    def capture(self, function):
        """The function's results and a function that replays it, on a side stream."""
        stream = self.xp.cuda.get_current_stream()
        stream.begin_capture()
        try:
            results = function()
        finally:
            graph = stream.end_capture()
        return results, graph.launch


class Torch:
    def put(self, array):
        return to_tensor(array).cuda()

    def get(self, tensor):
        assert tensor.is_cuda
        return from_tensor(tensor)

    def assign(self, target, source):
        target.copy_(source)

    def keep_busy(self):
        torch.cuda._sleep(_BUSY_CYCLES)

    def is_busy(self):
        return not torch.cuda.current_stream().query()

    @contextmanager
    def side_stream(self):
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            yield stream.cuda_stream
        stream.synchronize()

    def capture(self, function):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            results = function()
        return results, graph.replay

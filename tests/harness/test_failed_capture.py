"""A failed capture releases its pool once, whichever build of torch it runs under."""

import gc
from unittest.mock import Mock

import torch

from rope_bench._devices import cuda
from rope_bench._devices.device import Uncaptured


def test_a_torch_that_releases_a_failed_graphs_pool_does_not_release_it_twice(monkeypatch):
    released = []

    class Graph:
        def __init__(self, keep_graph=False):
            self.pool = None

        def capture_begin(self, pool=None):
            self.pool = pool

        def capture_end(self):
            if self.pool:
                raise RuntimeError("operation failed due to a previous error during capture")

        def __del__(self):  # as torch 2.14's does
            if self.pool:
                released.append(self.pool)

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: (0, 1))
    monkeypatch.setattr(torch.accelerator, "set_stream", Mock())
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", Mock(), raising=False)
    monkeypatch.setattr(torch._C, "_cuda_releasePool", lambda _, pool: released.append(pool), raising=False)
    monkeypatch.setattr(cuda, "_sleep", Mock())
    device = object.__new__(cuda.Cuda)
    vars(device).update(tensors=torch.device("cpu"), finish=Mock(), _stream=None, _brief=None)

    assert device.captured([]) is Uncaptured.REFUSED
    gc.collect()
    assert released == [(0, 1)]

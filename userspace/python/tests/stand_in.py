"""Makes a rank's CPU tensors pass for CUDA tensors of the stand-in driver, on which torch itself cannot run."""

import ctypes
import threading
from contextlib import contextmanager

import torch


class Gpu:
    def __init__(self, directory):
        from braid._torch.work import Finished

        # braid then finds it by its name.
        self.cuda = ctypes.CDLL(str(directory / "libcuda.so.1"))
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context := ctypes.c_void_p()), 0)
        self.call("cuCtxSetCurrent", context)
        self.current, self.functions = self.new_stream(), []
        torch.Tensor.is_cuda, torch.Tensor.is_cpu, torch.Tensor.get_device = True, False, lambda _: 0
        torch.cuda.current_stream, torch.cuda.Stream, torch.cuda.stream = (
            lambda _: self.current,
            self.new_stream,
            self.on,
        )
        Finished._devices = lambda _: frozenset()

    def call(self, name, *arguments):
        words = [ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments]
        assert getattr(self.cuda, name)(*words) == 0, name

    def new_stream(self, _gpu=0):
        self.call("cuStreamCreate", ctypes.byref(stream := ctypes.c_void_p()), 1)
        return type("Stream", (), {"cuda_stream": stream.value})

    @contextmanager
    def on(self, stream):
        outer, self.current = self.current, stream
        yield
        self.current = outer

    def stall(self):
        """The current stream runs nothing more until the result is set."""
        released = threading.Event()
        self.functions.append(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: released.wait()))
        self.call("cuLaunchHostFunc", self.current.cuda_stream, self.functions[-1], 0)
        return released

    def copy(self, target, source):
        """A kernel in the current stream."""
        self.call("cuMemcpyDtoDAsync_v2", target.data_ptr(), source.data_ptr(), source.nbytes, self.current.cuda_stream)

    def synchronize(self):
        self.call("cuStreamSynchronize", self.current.cuda_stream)

"""Two ranks, as threads, run each native collective on the stand-in CUDA driver. torch cannot run on that."""

import ctypes
from array import array
from concurrent.futures import ThreadPoolExecutor

from braid import _native

COUNT = 1000
CALL, SUM = (300.0, False, 0, None, ""), ("SUM", 1.0)
cuda = ctypes.CDLL("libcuda.so.1")
endpoints = [_native.Endpoint(rank, 2, "127.0.0.1", None) for rank in range(2)]


def on_device(value):
    address = ctypes.c_uint64()
    assert cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(4 * COUNT)) == 0
    assert cuda.cuMemcpyHtoD_v2(address, array("i", [value] * COUNT).tobytes(), ctypes.c_size_t(4 * COUNT)) == 0
    return address.value, 4 * COUNT


def value_of(span):
    host = (ctypes.c_int32 * COUNT)()
    assert cuda.cuMemcpyDtoH_v2(host, ctypes.c_uint64(span[0]), ctypes.c_size_t(span[1])) == 0
    [value] = set(host)
    return value


def play(rank):
    context = ctypes.c_void_p()
    assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), rank))
    assert cuda.cuCtxSetCurrent(context) == 0
    members, seen = [(n, each.address) for n, each in enumerate(endpoints)], []
    group = _native.Communicator(endpoints[rank], members, 0, "test", False, list)

    def run(name, inputs, outputs, root=0):
        what = (name, "int32", SUM, root)
        call = group.reserve(CALL, what, 4 * COUNT, [], [], None, None)
        call.run((rank, 0), what, inputs, outputs)
        call.end()

    # Each gets its own blocks `a`, `b`, `c` and `d`, which hold 1 to 4 on rank 0 and 11 to 14 on rank 1.
    for operation in [
        lambda a, b, c, d: run("all_reduce", [], [a]),
        lambda a, b, c, d: run("reduce", [], [a], 1),
        lambda a, b, c, d: run("broadcast", [], [a], 1),
        lambda a, b, c, d: run("all_gather", [a], [c, d]),
        lambda a, b, c, d: run("reduce_scatter", [a, b], [c]),
        lambda a, b, c, d: run("all_to_all", [a, b], [c, d]),
        lambda a, b, c, d: (run("gather", [a], [c, d] * rank, 1), run("scatter", [d, c] * rank, [b], 1)),
    ]:
        blocks = [on_device(10 * rank + n) for n in range(1, 5)]
        operation(*blocks)
        seen.append([value_of(block) for block in blocks])
    group.close(None)
    return seen


with ThreadPoolExecutor(2) as pool:
    results = list(zip(*pool.map(play, range(2)), strict=True))
assert results == [
    ([12, 2, 3, 4], [12, 12, 13, 14]),
    ([1, 2, 3, 4], [12, 12, 13, 14]),
    ([11, 2, 3, 4], [11, 12, 13, 14]),
    ([1, 2, 1, 11], [11, 12, 1, 11]),
    ([1, 2, 12, 4], [11, 12, 14, 14]),
    ([1, 2, 1, 11], [11, 12, 2, 12]),
    ([1, 11, 3, 4], [11, 1, 1, 11]),
], results
print(2 * len(results), "results were right")

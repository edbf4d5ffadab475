"""A rank that calls NVIDIA's libnccl in PyTorch's place, on the stand-in for CUDA in testbed/standin."""

import ctypes
import os
import time
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p

from keel_gpu import rank
from keel_gpu.collectives import UNWRITTEN
from keel_gpu.plan import RANKS, Plan, publish, wait_until

# NCCL opens NVML by this name, and must get the stand-in.
STANDIN = "libnvidia-ml.so.1"
UINT8, INT32, SUM = 1, 2, 0
WORD = 4


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class Nccl:
    def __init__(self, plan: Plan, number: int) -> None:
        self.peer = 1 - number
        self.cuda, self.nccl = ctypes.CDLL(STANDIN), ctypes.CDLL(os.environ["STANDIN_LIBRARY"])
        self.cuda.keel_standin_attach(self.nccl.ncclGetVersion)
        self.nccl.ncclGetLastError.restype = c_char_p
        self.comm, self.stream, self.source, self.target = (c_void_p() for _ in range(4))
        self.call("cudaSetDevice", number % plan.gpus)
        self.call("cudaStreamCreateWithFlags", byref(self.stream), 0)
        for buffer in self.source, self.target:
            self.call("cudaMalloc", byref(buffer), c_size_t(len(RANKS) * (max(plan.sizes) + WORD)))

        unique_id, store = UniqueId(), plan.path("store")
        if number == 0:
            self.call("ncclGetUniqueId", byref(unique_id))
            publish(store, bytes(unique_id))
        wait_until(store.exists, plan.limit)
        unique_id = UniqueId.from_buffer_copy(store.read_bytes())
        self.call("ncclCommInitRank", byref(self.comm), len(RANKS), unique_id, number)

    def call(self, name: str, *arguments: object) -> None:
        self.check(name, getattr(self.nccl if name.startswith("nccl") else self.cuda, name)(*arguments))

    def check(self, name: str, code: int) -> None:
        if code:
            print(f"{name} gave error {code}: {self.nccl.ncclGetLastError(None).decode()}", flush=True)
            # Exit handlers would race with NCCL's threads.
            os._exit(1)

    def run(self, name: str, data: bytes, result_size: int) -> bytes:
        # The stand-in sums only int32. Bytes of seven bits never carry, so whole words give the same sums.
        words = -(-result_size // WORD)
        if "reduce" in name:
            parts = (data[at : at + result_size] for at in range(0, len(data), result_size))
            data = b"".join(part.ljust(words * WORD, b"\0") for part in parts)
        self.call("cudaMemcpy", self.source, data, c_size_t(len(data)))
        self.call("cudaMemset", self.target, UNWRITTEN, c_size_t(result_size))
        buffers, queue = (self.source, self.target), (self.comm, self.stream)
        match name:
            case "all-reduce":
                self.call("ncclAllReduce", *buffers, c_size_t(words), INT32, SUM, *queue)
            case "all-gather":
                self.call("ncclAllGather", *buffers, c_size_t(len(data)), UINT8, *queue)
            case "reduce-scatter":
                self.call("ncclReduceScatter", *buffers, c_size_t(words), INT32, SUM, *queue)
            case "all-to-all":
                self.exchange(RANKS, len(data) // len(RANKS))
            case "send/recv":
                self.exchange((self.peer,), len(data))
        self.wait()
        result = ctypes.create_string_buffer(result_size)
        self.call("cudaMemcpy", result, self.target, c_size_t(result_size))
        return result.raw

    def exchange(self, peers: tuple[int, ...], size: int) -> None:
        self.call("ncclGroupStart")
        for index, peer in enumerate(peers):
            for function, buffer in ("ncclSend", self.source), ("ncclRecv", self.target):
                part = c_void_p(buffer.value + index * size)
                self.call(function, part, c_size_t(size), UINT8, peer, self.comm, self.stream)
        self.call("ncclGroupEnd")

    def wait(self) -> None:
        """Watches for an asynchronous error meanwhile, as PyTorch does."""
        error = c_int()
        while self.cuda.cudaStreamQuery(self.stream):
            self.call("ncclCommGetAsyncError", self.comm, byref(error))
            self.check("the proxy", error.value)
            time.sleep(0.001)

    def close(self) -> None:
        self.call("ncclCommDestroy", self.comm)


if __name__ == "__main__":
    rank.main(Nccl)

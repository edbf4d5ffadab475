"""A rank without PyTorch or NCCL. It moves real data through Keel's v8 table, and logs in NCCL's words.

STAND_IN_FAULT makes it misbehave: `bypass` sends the data around Keel, and `corrupt` changes a byte.
"""

import ctypes
import itertools
import os
import time
from ctypes import byref, c_char_p, c_int, c_size_t, c_ulong, c_void_p

from keel_gpu import rank
from keel_gpu.collectives import COLLECTIVES, add, half
from keel_gpu.plan import Plan, publish, wait_until

# A test finds each of these in NVIDIA's libraries.
NETWORK = "Using network %s"
CHANNELS = [f"Channel %02d/%d : %d[%d] -> %d[%d] [{way}] via NET/%s/%d" for way in ("send", "receive")]
PROTOCOL = "%s: %ld Bytes -> Algo %s proto %s"
OLD_PROTOCOL = "%ld Bytes -> Algo %d proto %d"
SHARED_MEMORY = "Channel %02d : %d[%d] -> %d[%d] via SHM/"

SLOTS = {"init": 1, "listen": 4, "connect": 5, "accept": 6, "regMr": 7, "isend": 10, "irecv": 11, "test": 13}
Logger = ctypes.CFUNCTYPE(None, c_int, c_ulong, c_char_p, c_int, c_char_p, c_char_p)
HOST_MEMORY = 1


class StandIn:
    def __init__(self, plan: Plan, number: int) -> None:
        self.plan, self.number, self.fault = plan, number, os.environ.get("STAND_IN_FAULT")
        self.letters = itertools.count()
        # Found by name, as NCCL finds it.
        library = ctypes.CDLL(f"libnccl-net-{os.environ['NCCL_NET_PLUGIN']}.so")
        self.table = (c_void_p * 19).in_dll(library, "ncclNetPlugin_v8")
        name = ctypes.string_at(self.table[0]).decode()
        self.logger = Logger(lambda *arguments: self.log(arguments[-1].decode()))
        self.call("init", self.logger)
        self.log(NETWORK % name)

        handle, listener = ctypes.create_string_buffer(128), c_void_p()
        self.call("listen", 0, handle, byref(listener))
        handle.raw = self.swap_by_file(handle.raw)
        self.sender, self.receiver = c_void_p(), c_void_p()
        while not (self.sender and self.receiver):
            if not self.sender:
                self.call("connect", 0, handle, byref(self.sender), None)
            if not self.receiver:
                self.call("accept", listener, byref(self.receiver), None)
            time.sleep(0.001)
        for line in CHANNELS:
            self.log(line % (0, 0, number, 0, 1 - number, 0, name, 0))

        size = 2 * max(plan.sizes)
        self.outbox, self.inbox = ctypes.create_string_buffer(size), ctypes.create_string_buffer(size)
        self.keys = c_void_p(), c_void_p()
        self.call("regMr", self.sender, self.outbox, c_size_t(size), HOST_MEMORY, byref(self.keys[0]))
        self.call("regMr", self.receiver, self.inbox, c_size_t(size), HOST_MEMORY, byref(self.keys[1]))

    def log(self, line: str) -> None:
        with open(os.environ["NCCL_DEBUG_FILE"], "a") as log:  # noqa: PTH123
            print(line, file=log)

    def call(self, name: str, *arguments: object) -> None:
        result = ctypes.CFUNCTYPE(c_int)(self.table[SLOTS[name]])(*arguments)
        assert result == 0, f"{name} returned {result}"

    def swap_by_file(self, data: bytes) -> bytes:
        letter = next(self.letters)
        publish(self.plan.path(f"letter-{letter}-{self.number}"), data)
        answer = self.plan.path(f"letter-{letter}-{1 - self.number}")
        assert wait_until(answer.exists, self.plan.limit)
        return answer.read_bytes()

    def swap_by_keel(self, data: bytes, size: int) -> bytes:
        ctypes.memmove(self.outbox, data, len(data))
        send, receive, done = c_void_p(), c_void_p(), c_int()
        inbox, room, tag = c_void_p(ctypes.addressof(self.inbox)), c_int(size), c_int(0)
        self.call("irecv", self.receiver, 1, *map(byref, [inbox, room, tag, self.keys[1], receive]))
        waiting = [receive]
        while waiting or not send:
            if not send:
                self.call("isend", self.sender, self.outbox, size, 0, self.keys[0], byref(send))
                waiting += [send] if send else []
            for request in list(waiting):
                self.call("test", request, byref(done), None)
                if done:
                    waiting.remove(request)
            time.sleep(0.001)
        return self.inbox.raw[: len(data)]

    def run(self, name: str, data: bytes, result_size: int) -> bytes:
        collective = next(collective for collective in COLLECTIVES if collective.name == name)
        protocol = os.environ["NCCL_PROTO"]
        if not collective.is_point_to_point:
            self.log(PROTOCOL % (name, len(data), "RING", protocol.upper()))
        if collective.parts == 2:
            ours, leaving = half(data, self.number), half(data, 1 - self.number)
        else:
            ours = leaving = data
        if self.fault == "bypass":
            theirs = self.swap_by_file(leaving)
        else:
            theirs = self.swap_by_keel(leaving, collective.least_traffic(len(leaving), protocol))
        if self.fault == "corrupt" and len(theirs) > 1:
            theirs = theirs[:-1] + bytes([theirs[-1] ^ 1])
        if "reduce" in name:
            return add(ours, theirs)
        return theirs if name == "send/recv" else (ours + theirs, theirs + ours)[self.number]

    def close(self) -> None:
        # v8 has no finalize, so Keel's threads could log into an interpreter that is being taken down.
        os._exit(0)


if __name__ == "__main__":
    rank.main(StandIn)

"""The functions of keel.h, in the library that NCCL loads."""

import ctypes
import json
from typing import Any, NamedTuple


class Traffic(NamedTuple):
    sent: int
    received: int

    def since(self, earlier: "Traffic") -> "Traffic":
        return Traffic(self.sent - earlier.sent, self.received - earlier.received)


class Keel:
    def __init__(self, library: str) -> None:
        self._library = ctypes.CDLL(library)
        self._library.minibatch_begin_hook.restype = None
        self._library.keel_snapshot.argtypes = [ctypes.c_char_p, ctypes.c_size_t]
        self._library.keel_snapshot.restype = ctypes.c_size_t

    def begin_step(self) -> None:
        self._library.minibatch_begin_hook()

    def snapshot(self, size: int = 1 << 16) -> Any:  # noqa: ANN401
        text = ctypes.create_string_buffer(size)
        length = self._library.keel_snapshot(text, size)
        return json.loads(text.value) if length < size else self.snapshot(2 * length)

    def traffic(self) -> Traffic:
        counters = self.snapshot()["counters"]
        return Traffic(counters["bytes_sent"], counters["bytes"] - counters["bytes_sent"])

    def bytes_by_nic(self) -> dict[str, int]:
        return {nic["name"]: nic["counters"]["bytes"] for nic in self.snapshot()["nics"]}

    def recoveries(self) -> int:
        return int(self.snapshot()["counters"]["recoveries"])

    def is_idle(self) -> bool:
        return not any(session["open_requests"] for session in self.snapshot()["sessions"])

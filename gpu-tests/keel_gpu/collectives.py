"""The collectives for two ranks, with their inputs and exact results, on bytes."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from math import ceil
from typing import Protocol

SEVEN_BITS = bytes(value & 0x7F for value in range(256))
# No input and no sum of two has this value, so it shows a byte that was never written.
UNWRITTEN = 0xFF
# LL adds a flag of 4 bytes to every 4, and LL128 one of 8 to every 120.
GROWTH = {"LL": Fraction(2), "LL128": Fraction(128, 120), "Simple": Fraction(1)}


def add(left: bytes, right: bytes) -> bytes:
    # Bytes of seven bits never carry, so one long addition sums them all.
    return (int.from_bytes(left, "big") + int.from_bytes(right, "big")).to_bytes(len(left), "big")


def half(data: bytes, rank: int) -> bytes:
    return data[: len(data) // 2] if rank == 0 else data[len(data) // 2 :]


@dataclass(frozen=True)
class Collective:
    name: str
    parts: int  # the input's length, in units of what must cross the network each way
    result: Callable[[bytes, bytes, int], bytes]  # from the inputs of ranks 0 and 1, at a rank
    is_point_to_point: bool = False

    def input(self, rank: int, size: int, seed: int) -> bytes:
        dice = random.Random(f"{self.name} {rank} {size} {seed}")
        return dice.randbytes(self.parts * size).translate(SEVEN_BITS)

    def protocol_under(self, setting: str) -> str:
        """NCCL has no LL128 for sends and receives."""
        return "Simple" if self.is_point_to_point and setting == "LL128" else setting

    def least_traffic(self, size: int, setting: str) -> int:
        return ceil(size * GROWTH[self.protocol_under(setting)])


ALL_REDUCE = Collective("all-reduce", 1, lambda a, b, _: add(a, b))
COLLECTIVES = (
    ALL_REDUCE,
    Collective("all-gather", 1, lambda a, b, _: a + b),
    Collective("reduce-scatter", 2, lambda a, b, rank: half(add(a, b), rank)),
    Collective("all-to-all", 2, lambda a, b, rank: half(a, rank) + half(b, rank), is_point_to_point=True),
    Collective("send/recv", 1, lambda a, b, rank: (b, a)[rank], is_point_to_point=True),
)


class Backend(Protocol):
    def run(self, name: str, data: bytes, result_size: int) -> bytes: ...

    def close(self) -> None: ...


def check(backend: Backend, collective: Collective, rank: int, size: int, seed: int = 0) -> list[str]:
    """Runs a collective once, and says what is wrong with its result."""
    inputs = collective.input(0, size, seed), collective.input(1, size, seed)
    expected = collective.result(*inputs, rank)
    result = backend.run(collective.name, inputs[rank], len(expected))
    if result == expected:
        return []
    wrong = [at for at, (got, wanted) in enumerate(zip(result, expected, strict=True)) if got != wanted]
    first = wrong[0]
    return [
        f"{len(wrong)} of {len(expected)} bytes are wrong; "
        f"byte {first} is {result[first]} instead of {expected[first]}"
    ]

"""A rank that changes the last byte of each of NCCL's results."""

from real_nccl import Nccl

from keel_gpu import rank


class Corrupting(Nccl):
    def run(self, name: str, data: bytes, result_size: int) -> bytes:
        result = super().run(name, data, result_size)
        # The ranks agree on when to stop with a result of one byte.
        return result if result_size == 1 else result[:-1] + bytes([result[-1] ^ 1])


if __name__ == "__main__":
    rank.main(Corrupting)

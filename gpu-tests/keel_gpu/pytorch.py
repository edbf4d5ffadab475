"""A rank that runs the collectives with torch.distributed."""

from datetime import timedelta

import torch
import torch.distributed as dist

from . import rank
from .collectives import UNWRITTEN
from .plan import RANKS, Plan


class PyTorch:
    def __init__(self, plan: Plan, number: int) -> None:
        self.peer = 1 - number
        self.device = torch.device(f"cuda:{number % plan.gpus}" if plan.gpus else "cpu")
        if plan.gpus:
            torch.cuda.set_device(self.device)
        dist.init_process_group(
            "nccl" if plan.gpus else "gloo",
            init_method=f"file://{plan.path('store')}",
            rank=number,
            world_size=len(RANKS),
            timeout=timedelta(seconds=plan.limit),
        )

    def run(self, name: str, data: bytes, result_size: int) -> bytes:
        # Only copies and NCCL touch the GPU, so no other kernel waits behind one that spins.
        source = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(self.device)
        target = torch.full((result_size,), UNWRITTEN, dtype=torch.uint8).to(self.device)
        match name:
            case "all-reduce":
                dist.all_reduce(source)
                target = source
            case "all-gather":
                dist.all_gather_into_tensor(target, source)
            case "reduce-scatter":
                dist.reduce_scatter_tensor(target, source)
            case "all-to-all":
                dist.all_to_all_single(target, source)
            case "send/recv":
                both = [dist.P2POp(dist.isend, source, self.peer), dist.P2POp(dist.irecv, target, self.peer)]
                for work in dist.batch_isend_irecv(both):
                    work.wait()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        result = bytearray(result_size)
        torch.frombuffer(result, dtype=torch.uint8).copy_(target)
        return bytes(result)

    def close(self) -> None:
        dist.destroy_process_group()


if __name__ == "__main__":
    rank.main(PyTorch)

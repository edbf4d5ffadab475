"""What the launcher and its two ranks agree on, and the files through which they talk."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

RANKS = (0, 1)
PROTOCOLS = ("LL", "LL128", "Simple")  # in the order of NCCL's numbers for them
REPORT_VERSION = 1


@dataclass(frozen=True)
class Plan:
    folder: str
    library: str
    protocol: str
    gpus: int  # with 0, PyTorch uses gloo on the CPU
    drill: bool  # rank 0 breaks its own paths; otherwise the launcher cuts a NIC
    limit: float  # seconds for a rank's whole run
    patience: float = 60  # seconds for the counters to show traffic or a recovery
    # Odd, so that ends are ragged. The largest is more than a channel's buffer holds.
    sizes: tuple[int, ...] = (1, 4099, 5_000_011)

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decode(cls, text: str) -> "Plan":
        return cls(**json.loads(text))

    def path(self, name: str) -> Path:
        return Path(self.folder, name)

    def nccl_log(self, rank: int) -> Path:
        return self.path(f"nccl-{rank}.log")

    def output(self, rank: int) -> Path:
        return self.path(f"output-{rank}.log")

    def report(self, rank: int) -> Path:
        return self.path(f"report-{rank}.json")

    def nic_to_cut(self) -> Path:
        return self.path("nic-to-cut")


def publish(path: Path, content: bytes) -> None:
    """Writes a file so that whoever polls for it never sees a part."""
    draft = path.with_name(path.name + ".draft")
    draft.write_bytes(content)
    draft.rename(path)


def wait_until(holds: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not holds():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True

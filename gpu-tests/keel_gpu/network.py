"""The NICs that the ranks use, and how a path among them is cut."""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .plan import RANKS


@dataclass(frozen=True)
class Network:
    environments: list[dict[str, str]]  # by rank
    cut: Callable[[str], None] | None  # takes a NIC's name; without it, Keel's drill breaks the paths


def host_has_nics(root: Path = Path("/")) -> bool:
    """A container sees its host's devices in sysfs even when it cannot open them."""

    def is_usable(verbs: Path) -> bool:
        device = root / "sys/class/infiniband" / (verbs / "ibdev").read_text().strip()
        return (
            os.access(root / "dev/infiniband" / verbs.name, os.R_OK | os.W_OK)
            # A channel adapter, so InfiniBand or RoCE, and not iWARP or EFA.
            and (device / "node_type").read_text().startswith("1:")
            and any(state.read_text().startswith("4:") for state in device.glob("ports/*/state"))
        )

    return any(map(is_usable, root.glob("sys/class/infiniband_verbs/uverbs*")))


@contextmanager
def host_nics(cut_command: str | None, mend_command: str | None) -> Iterator[Network]:
    """Only the user's own commands ever touch a real link. A cut that was begun is always mended."""
    touched = []

    def run(command: str | None, nic: str) -> None:
        if command:
            subprocess.run(command, shell=True, check=True, env={**os.environ, "NIC": nic})

    def cut(nic: str) -> None:
        touched.append(nic)
        run(cut_command, nic)

    try:
        yield Network([{} for _ in RANKS], cut if cut_command else None)
    finally:
        for nic in touched:
            run(mend_command, nic)


@contextmanager
def softverbs(bundle: Path, protocol: str) -> Iterator[Network]:
    """Two NICs for each rank. The loss is silent, so Keel can only notice it with work in flight."""
    # A CPU's copy is not atomic for a line of 128 bytes, as LL128 needs.
    options = ["--flags-last"] if protocol == "LL128" else []
    command = [str(bundle / "softverbs-fabric"), *options]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as fabric:
        assert fabric.stdout
        description = fabric.stdout.readline().strip()
        if not description:
            raise subprocess.CalledProcessError(fabric.wait(), command)
        shared = {
            "SOFTVERBS_FABRIC": description,
            # Not by LD_LIBRARY_PATH: other libraries in PyTorch may need the real libibverbs.
            "NCCL_IBVERBS_LIB": str(bundle / "softverbs/libibverbs.so.1"),
            # NCCL opens verbs for itself too, even beside a plugin.
            "NCCL_IB_DISABLE": "1",
            # softverbs copies with the kernel's help, which reaches ordinary pinned pages and no GPU memory.
            "NCCL_NET_GDR_LEVEL": "LOC",
            "NCCL_CUMEM_HOST_ENABLE": "0",
            # To NCCL, all NICs that are not on PCI are ports of one card, to be fused.
            "NCCL_NET_MERGE_LEVEL": "LOC",
        }
        environments = [{**shared, "NCCL_IB_HCA": f"=soft{2 * rank},soft{2 * rank + 1}"} for rank in RANKS]
        yield Network(environments, lambda nic: print(nic, file=fabric.stdin, flush=True))

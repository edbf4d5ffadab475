"""A host with emulated GPUs and no NIC, for the ranks of real_nccl.py."""

import subprocess
from pathlib import Path

from real_nccl import STANDIN

from keel_gpu.__main__ import ROOT

GPUS = ("0000:a0:00.0", "0000:b0:00.0")
GPU_FILES = {"class": "0x030200", "vendor": "0x10de", "numa_node": "0"}


def write_sysfs(sysfs: Path) -> None:
    """Not softverbs' imitation: on a real host, NCCL reads a /sys that knows nothing of those NICs."""
    for folder in "class/pci_bus", "devices/system/node/node0":
        (sysfs / folder).mkdir(parents=True)
    (sysfs / "devices/system/node/node0/cpumap").write_text("ffffffff\n")
    for gpu in GPUS:
        bus = gpu.rsplit(":", 1)[0]
        bridge = sysfs / f"devices/pci{bus}/{bus}:01.0"
        for folder in gpu, f"pci_bus/{bus}":
            (bridge / folder).mkdir(parents=True)
        (sysfs / "class/pci_bus" / bus).symlink_to(bridge / "pci_bus" / bus)
        for name, text in GPU_FILES.items():
            (bridge / gpu / name).write_text(f"{text}\n")


def environment(folder: Path, release: str) -> dict[str, str]:
    """Makes the host in an empty folder. The other variables of NCCL are left to the harness."""
    write_sysfs(folder / "sys")
    (folder / STANDIN).symlink_to(ROOT / "target/release/libkeel_standin.so")
    return {
        "LD_LIBRARY_PATH": str(folder),
        # The stand-in does not play this algorithm.
        "NCCL_PAT_ENABLE": "0",
        "STANDIN_LIBRARY": subprocess.check_output([ROOT / "testbed/fetch-nccl", release], text=True).strip(),
        "STANDIN_GPUS": ",".join(GPUS),
        "STANDIN_SYSFS": str(folder / "sys"),
        "STANDIN_SOFTVERBS": "true",
        "STANDIN_MEMORY": "plain",
        "STANDIN_SM": "90",
        "STANDIN_GDR": "true",
        "STANDIN_DMABUF": "true",
    }

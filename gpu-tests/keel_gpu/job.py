"""Starts the two ranks, cuts the path when they are ready for it, and sees them end."""

import os
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

from .network import Network
from .plan import RANKS, Plan

# For a rank to report its peer's failure, or its own lack of time.
GRACE = 10


def environment(plan: Plan, rank: int) -> dict[str, str]:
    search_path = [str(Path(plan.library).parent), os.environ.get("LD_LIBRARY_PATH", "")]
    return {
        "LD_LIBRARY_PATH": ":".join(filter(None, search_path)),
        "NCCL_NET_PLUGIN": "keel",
        "NCCL_NET": "keel",
        "NCCL_NET_PLUGIN_REF_COUNT": "1",
        # Between "hosts" NCCL uses neither P2P nor shared memory, and lets two ranks have one GPU.
        "NCCL_HOSTID": f"keel-host-{rank}",
        # NVLink can join hosts too.
        "NCCL_MNNVL_ENABLE": "0",
        "NCCL_PROTO": plan.protocol,
        # Sends and receives ignore NCCL_PROTO. They take LL if it has buffers, up to a threshold.
        "NCCL_ALLOC_P2P_NET_LL_BUFFERS": str(int(plan.protocol == "LL")),
        "NCCL_P2P_LL_THRESHOLD": str(max(plan.sizes)),
        "NCCL_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
        # Its fixed port may belong to another job on this host.
        "NCCL_RAS_ENABLE": "0",
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_SUBSYS": "INIT,ENV,NET,P2P,SHM,TUNING",
        "NCCL_DEBUG_FILE": str(plan.nccl_log(rank)),
        "NCCL_KEEL_DUMP_DIR": plan.folder,
        "NCCL_KEEL_DRILL": str(int(plan.drill and rank == 0)),
        "MINIBATCH_HOOK": "0",
    }


def run(plan: Plan, network: Network, program: list[str]) -> list[int]:
    """Returns the ranks' exit statuses."""
    Path(plan.folder).mkdir(parents=True)
    with ExitStack() as stack:
        ranks = []
        for rank in RANKS:
            process = subprocess.Popen(
                [*program, plan.encode(), str(rank)],
                env={**os.environ, **environment(plan, rank), **network.environments[rank]},
                stdin=subprocess.DEVNULL,
                stdout=stack.enter_context(plan.output(rank).open("w")),
                stderr=subprocess.STDOUT,
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            ranks.append(process)

        cut, deadline = network.cut, time.monotonic() + plan.limit + GRACE
        while None in (statuses := [process.poll() for process in ranks]) and time.monotonic() < deadline:
            if any(statuses):
                deadline = min(deadline, time.monotonic() + GRACE)
            if cut and plan.nic_to_cut().exists():
                cut(plan.nic_to_cut().read_text())
                cut = None
            time.sleep(0.02)
    return [process.returncode for process in ranks]

"""One rank's run. It records what happened, and evidence.py judges that."""

import faulthandler
import json
import os
import sys
import threading
import time
from collections.abc import Callable

from .collectives import ALL_REDUCE, COLLECTIVES, Backend, Collective, check
from .keel import Keel, Traffic
from .plan import RANKS, REPORT_VERSION, Plan, publish, wait_until

ROUNDS_AROUND_THE_CUT = 2


class Rank:
    def __init__(self, plan: Plan, number: int, keel: Keel, backend: Backend) -> None:
        self.plan, self.number, self.keel, self.backend = plan, number, keel, backend
        self.rounds = 0

    def measure(self, collective: Collective) -> dict[str, object]:
        before = self.keel.traffic()
        wrong = [
            fault for size in self.plan.sizes for fault in check(self.backend, collective, self.number, size)
        ]
        least = collective.least_traffic(sum(self.plan.sizes), self.plan.protocol)
        return {"wrong": wrong, **self.traffic_since(before, least)._asdict()}

    def traffic_since(self, before: Traffic, least: int) -> Traffic:
        """A kernel can end before NCCL's proxy has sent its last piece, or tested its last receive."""
        wait_until(
            lambda: min(self.keel.traffic().since(before)) >= least and self.keel.is_idle(),
            self.plan.patience / len(COLLECTIVES),
        )
        return self.keel.traffic().since(before)

    def outlive_a_cut(self) -> dict[str, object]:
        """All-reduces without a pause: before the cut, until both ranks have recovered, and afterwards."""
        idle = self.keel.bytes_by_nic()
        wrong = self.all_reduce(ROUNDS_AROUND_THE_CUT)
        busy, earlier = self.keel.bytes_by_nic(), self.keel.recoveries()
        nic = max(busy, key=lambda name: busy[name] - idle.get(name, 0), default="")
        # Otherwise rank 1 could recover before it has counted.
        self.holds_at_both(True)
        cutter = threading.Thread(target=self.cut, args=[nic])
        cutter.start()
        deadline = time.monotonic() + self.plan.patience
        while True:
            wrong += self.all_reduce(1)
            if self.holds_at_both(self.keel.recoveries() > earlier or time.monotonic() > deadline):
                break
        cutter.join()
        recoveries, before = self.keel.recoveries() - earlier, self.keel.traffic()
        wrong += self.all_reduce(ROUNDS_AROUND_THE_CUT)
        least = ALL_REDUCE.least_traffic(ROUNDS_AROUND_THE_CUT * max(self.plan.sizes), self.plan.protocol)
        afterwards = self.traffic_since(before, least)._asdict()
        return {"wrong": wrong, "nic": nic, "recoveries": recoveries, "rounds": self.rounds, **afterwards}

    def cut(self, nic: str) -> None:
        if self.number == 0 and self.plan.drill:
            self.keel.begin_step()
        elif self.number == 0 and nic:
            publish(self.plan.nic_to_cut(), nic.encode())

    def all_reduce(self, rounds: int) -> list[str]:
        wrong = []
        for _ in range(rounds):
            self.rounds += 1
            wrong += check(self.backend, ALL_REDUCE, self.number, max(self.plan.sizes), self.rounds)
        return wrong

    def holds_at_both(self, holds_here: bool) -> bool:
        return self.backend.run(ALL_REDUCE.name, bytes([holds_here]), 1)[0] == len(RANKS)


def give_up(keel: Keel) -> None:
    faulthandler.dump_traceback()
    print(json.dumps(keel.snapshot()), file=sys.stderr)
    print("out of time; the stacks and Keel's snapshot are above", file=sys.stderr, flush=True)
    os._exit(1)


def main(open_backend: Callable[[Plan, int], Backend]) -> None:
    plan, number = Plan.decode(sys.argv[1]), int(sys.argv[2])
    faulthandler.enable()
    keel = Keel(plan.library)
    watchdog = threading.Timer(plan.limit, give_up, [keel])
    watchdog.daemon = True
    watchdog.start()

    rank = Rank(plan, number, keel, open_backend(plan, number))
    report = {
        "version": REPORT_VERSION,
        "collectives": {collective.name: rank.measure(collective) for collective in COLLECTIVES},
        "cut": rank.outlive_a_cut(),
        "snapshot": keel.snapshot(),
    }
    publish(plan.report(number), json.dumps(report).encode())
    wait_until(lambda: all(plan.report(each).exists() for each in RANKS), plan.limit)
    rank.backend.close()

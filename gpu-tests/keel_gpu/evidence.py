"""Judges a finished job by the ranks' reports and NCCL's logs."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .collectives import ALL_REDUCE, COLLECTIVES, Collective
from .plan import PROTOCOLS, RANKS, Plan

NETWORK = re.compile(r"Using network (\S+)")
CHANNEL = re.compile(r"Channel [\d/]+ : .*?(?:\[(send|receive)\] )?via (NET/[^/\s]+|\w+)")
PROTOCOL = re.compile(r"Bytes -> Algo \S+ proto (\S+)")
FAULT = re.compile(r"NET/Keel: .*: fault: ")
RECOVERY = re.compile(r"NET/Keel: .*: recovered after \d+ ms, now on ")
DRILL = re.compile(r"NET/Keel: drill at step 0: ([1-9]\d*) of \1 connections recovered")
LINES_AT_EACH_END = 8


@dataclass(frozen=True)
class Check:
    title: str
    faults: list[str]


def judge(plan: Plan, statuses: list[int]) -> list[Check]:
    logs = [text_of(plan.nccl_log(rank)) for rank in RANKS]
    checks = [Check("both ranks ran to the end", list(early_ends(plan, statuses, logs)))]
    if not all(plan.report(rank).exists() for rank in RANKS):
        return checks
    reports = [json.loads(plan.report(rank).read_text()) for rank in RANKS]

    checks.append(Check("NCCL's log has every channel on Keel", list(foreign_channels(logs))))
    # Only rank 0 logs the choice.
    checks.append(
        Check(f"NCCL's log has every collective on {plan.protocol}", other_protocols(plan, logs[0]))
    )
    for collective in COLLECTIVES:
        records = [report["collectives"][collective.name] for report in reports]
        title = f"{collective.name} ({collective.protocol_under(plan.protocol)})"
        checks += delivery(title, records, collective, sum(plan.sizes), plan)

    records = [report["cut"] for report in reports]
    cut = "the drill" if plan.drill else f"the cut of {records[0]['nic'] or 'no NIC'}"
    checks.append(Check(f"both ranks recovered from {cut}", list(missed_recovery(plan, records, logs))))
    return checks + delivery("all-reduce across the cut", records, ALL_REDUCE, max(plan.sizes), plan)


def text_of(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""


def excerpt(lines: list[str]) -> list[str]:
    """A crash is named before its stacks, and the cause of an error is in the last warning."""
    if len(lines) <= 2 * LINES_AT_EACH_END:
        return lines
    return [*lines[:LINES_AT_EACH_END], "...", *lines[-LINES_AT_EACH_END:]]


def early_ends(plan: Plan, statuses: list[int], logs: list[str]) -> Iterator[str]:
    for rank in RANKS:
        if statuses[rank] != 0 or not plan.report(rank).exists():
            yield f"rank {rank} ended with status {statuses[rank]}"
            warnings = [line for line in logs[rank].splitlines() if " WARN " in line]
            for line in excerpt(warnings) + excerpt(text_of(plan.output(rank)).splitlines()):
                yield f"  {line[:400]}"


def foreign_channels(logs: list[str]) -> Iterator[str]:
    for rank, log in enumerate(logs):
        if (networks := set(NETWORK.findall(log))) != {"keel"}:
            yield f"rank {rank} used the networks {sorted(networks)}"
        if (channels := set(CHANNEL.findall(log))) != {("send", "NET/keel"), ("receive", "NET/keel")}:
            yield f"rank {rank} has the channels {sorted(channels)}"


def other_protocols(plan: Plan, log: str) -> list[str]:
    # Up to 2.23 NCCL logs a number.
    used = {(PROTOCOLS[int(name)] if name.isdigit() else name).upper() for name in PROTOCOL.findall(log)}
    return [] if used == {plan.protocol.upper()} else [f"NCCL chose {sorted(used)}"]


def delivery(title: str, records: list[Any], collective: Collective, size: int, plan: Plan) -> list[Check]:
    least = collective.least_traffic(size, plan.protocol)
    wrong = [f"rank {rank}: {fault}" for rank in RANKS for fault in records[rank]["wrong"]]
    short = [
        f"rank {rank} {direction} {records[rank][direction]} bytes through Keel, and needed {least}"
        for rank in RANKS
        for direction in ("sent", "received")
        if records[rank][direction] < least
    ]
    return [Check(f"{title} is exact", wrong), Check(f"{title} is in Keel's counters", short)]


def missed_recovery(plan: Plan, records: list[Any], logs: list[str]) -> Iterator[str]:
    for rank in RANKS:
        if records[rank]["recoveries"] == 0:
            yield f"rank {rank} counted no recovery"
    for line in [DRILL] if plan.drill else [FAULT, RECOVERY]:
        if not any(map(line.search, logs)):
            yield f"no log has a line like /{line.pattern}/"

"""Runs PyTorch's collectives through Keel with each protocol, and cuts a path under them."""

import argparse
import importlib.util
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from . import evidence, job, network
from .plan import PROTOCOLS, Plan

ROOT = Path(__file__).resolve().parents[2]
BUNDLE = ROOT / "target/gpu-bundle"
LIBRARY = BUNDLE / "libnccl-net-keel.so"
RANK_PROGRAM = [sys.executable, "-B", "-u", "-m", "keel_gpu.pytorch"]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-tests/run", description=__doc__)
    add = parser.add_argument
    add("--protocol", action="append", choices=PROTOCOLS, help="only this one; may be repeated")
    add("--softverbs", action="store_true", help="use softverbs although the host has NICs")
    add("--prebuilt", action="store_true", help="use target/gpu-bundle as it is, although there is cargo")
    add("--cut", metavar="COMMAND", help="cuts the real NIC named in $NIC, in place of Keel's drill")
    add("--mend", metavar="COMMAND", help="undoes --cut")
    add("--limit", metavar="SECONDS", type=int, default=180, help="for each protocol (%(default)s)")
    add("--logs", metavar="FOLDER", type=Path, default=ROOT / "target/gpu-logs", help="(target/gpu-logs)")
    options = parser.parse_args()
    options.softverbs |= not network.host_has_nics()
    if bool(options.cut) != bool(options.mend):
        parser.error("--cut and --mend go together")
    if options.cut and options.softverbs:
        parser.error("--cut is for the host's own NICs, and this run uses softverbs")
    if options.limit <= 0:
        parser.error("--limit must be positive")
    return options


def count_gpus() -> int:
    """Says what the test runs on, or why it is skipped."""
    if not importlib.util.find_spec("torch"):
        print(f"skipped: {sys.executable} has no PyTorch; PYTHON names another interpreter")
        return 0
    import torch

    if not torch.cuda.is_available():
        print(f"skipped: PyTorch {torch.__version__} sees no GPU")
        return 0
    names = [torch.cuda.get_device_name(gpu) for gpu in range(min(2, torch.cuda.device_count()))]
    print(f"PyTorch {torch.__version__}, NCCL {torch.cuda.nccl.version()}, on {' and '.join(names)}")
    return len(names)


def prepare_bundle(prebuilt: bool) -> None:
    if shutil.which("cargo") and not prebuilt:
        subprocess.run(["make", "--no-print-directory", "-C", str(ROOT), "gpu-bundle"], check=True)
    elif not LIBRARY.exists():
        sys.exit(f"there is no {BUNDLE}: run `make gpu-bundle` where there is cargo, and copy that folder")


def run_protocol(protocol: str, gpus: int, options: argparse.Namespace) -> list[evidence.Check]:
    folder = options.logs.resolve() / f"keel-{protocol}"
    shutil.rmtree(folder, ignore_errors=True)
    print(f"\n== {protocol}, on {'softverbs' if options.softverbs else 'the NICs of this host'}")
    with (
        network.softverbs(BUNDLE, protocol)
        if options.softverbs
        else network.host_nics(options.cut, options.mend)
    ) as nics:
        plan = Plan(str(folder), str(LIBRARY), protocol, gpus, drill=not nics.cut, limit=options.limit)
        statuses = job.run(plan, nics, RANK_PROGRAM)
    checks = evidence.judge(plan, statuses)
    for check in checks:
        print("FAILED " if check.faults else "ok     ", "\n          ".join([check.title, *check.faults]))
    return checks


def main() -> int:
    options = parse_options()
    gpus = count_gpus()
    if not gpus:
        print("0 passed, 0 failed, 1 skipped")
        return 0
    prepare_bundle(options.prebuilt)
    checks = [check for name in options.protocol or PROTOCOLS for check in run_protocol(name, gpus, options)]
    failed = sum(bool(check.faults) for check in checks)
    print(f"\nThe logs are in {options.logs}\n{len(checks) - failed} passed, {failed} failed, 0 skipped")
    return int(failed > 0)


if __name__ == "__main__":
    # As an exception, so that the ranks are ended and a cut link is mended.
    for ending in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(main())
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"gpu-tests/run: {error}")

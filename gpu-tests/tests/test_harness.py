"""Tests all of `make test-gpu` that needs no GPU, against the real plugin on softverbs."""

import importlib.util
import io
import mmap
import os
import subprocess
import sys
import tempfile
import unittest
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import stand_in

from keel_gpu import __main__ as command
from keel_gpu import evidence, job, network
from keel_gpu.__main__ import BUNDLE, LIBRARY, ROOT
from keel_gpu.plan import PROTOCOLS, Plan

STAND_IN = [sys.executable, "-B", stand_in.__file__]
ENDED, CHANNELS, PROTOCOL = "ran to the end", "every channel", "every collective"
EXACT, COUNTED, RECOVERED = "is exact", "counters", "recovered"
IMPATIENT = 0.3
SmallPlan = partial(Plan, sizes=(1, 4099, 70_001))
DRILLED = network.Network([], cut=None)


class Harness(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def launch(
        self,
        host: network.Network,
        *,
        program: list[str] = STAND_IN,
        variables: dict[str, str] | None = None,
        **changes: object,
    ) -> Plan:
        """softverbs plays the host's NICs, so only `host` may cut it."""
        with network.softverbs(BUNDLE, "Simple") as nics:
            extra = {"NCCL_KEEL_QUERY_DIR": str(self.folder), **(variables or {})}
            nics = network.Network([{**each, **extra} for each in nics.environments], host.cut)
            plan = SmallPlan(str(self.folder / "job"), str(LIBRARY), "Simple", 0, not nics.cut, limit=120)
            plan = replace(plan, **changes)
            self.statuses = job.run(plan, nics, program)
        return plan

    def expect_failures(self, plan: Plan, *kinds: str) -> str:
        """All checks of these kinds fail, and no others. Returns what they say."""
        checks = evidence.judge(plan, self.statuses)
        for check in checks:
            self.assertEqual(bool(check.faults), any(kind in check.title for kind in kinds), check)
        for kind in kinds:
            self.assertTrue(any(kind in check.title for check in checks), kind)
        return "\n".join(fault for check in checks for fault in check.faults)

    def run_command(self, *options: str, **variables: str) -> tuple[int, str]:
        """The whole command, on a host that has a GPU and the bundle, and no cargo."""
        variables |= {"PATH": "", "NCCL_KEEL_QUERY_DIR": str(self.folder)}
        with (
            mock.patch.multiple(command, RANK_PROGRAM=STAND_IN, Plan=SmallPlan, count_gpus=lambda: 1),
            mock.patch.object(sys, "argv", ["run", "--softverbs", "--logs", str(self.folder), *options]),
            mock.patch.dict(os.environ, variables),
            redirect_stdout(io.StringIO()) as output,
        ):
            return command.main(), output.getvalue()

    def test_each_protocol_passes_across_a_cut(self) -> None:
        status, output = self.run_command()
        self.assertEqual((status, output.splitlines()[-1]), (0, "48 passed, 0 failed, 0 skipped"), output)
        self.assertEqual(output.count("both ranks recovered from the cut of soft0"), len(PROTOCOLS))
        for protocol in PROTOCOLS:
            log = (self.folder / f"keel-{protocol}/nccl-0.log").read_text()
            self.assertRegex(log, r"recovered after .* now on soft1")

    def test_without_recovery_the_cut_fails_the_command(self) -> None:
        status, output = self.run_command("--protocol=Simple", NCCL_KEEL_RECOVERY="0", NCCL_IB_TIMEOUT="10")
        self.assertEqual((status, output.splitlines()[-1]), (1, "0 passed, 1 failed, 0 skipped"), output)
        self.assertIn("returned 6", output)

    def test_real_nics_get_the_drill_and_only_a_log_that_shows_keel_passes(self) -> None:
        with network.host_nics(None, None) as host:
            plan = self.launch(host)
        self.expect_failures(plan)
        log = plan.nccl_log(0).read_text()
        for changed, failures in [
            (log.replace("network keel", "network Socket"), [CHANNELS]),
            (log.replace("[send] via NET/keel", "[send] via NET/IB"), [CHANNELS]),
            (log + stand_in.SHARED_MEMORY % (1, 0, 0, 1, 0), [CHANNELS]),
            (log + stand_in.OLD_PROTOCOL % (8, 1, 0), [PROTOCOL]),
            (log + stand_in.OLD_PROTOCOL % (8, 1, 2), []),
            (log.replace("2 of 2 connections", "1 of 2 connections"), [RECOVERED]),
            ("", [CHANNELS, PROTOCOL, RECOVERED]),
        ]:
            plan.nccl_log(0).write_text(changed)
            self.expect_failures(plan, *failures)
        plan.nccl_log(0).write_text(log)
        self.expect_failures(replace(plan, protocol="LL"), PROTOCOL, "(LL) is in")

    def test_traffic_that_goes_around_keel_fails(self) -> None:
        with network.host_nics("true", "true") as host:
            plan = self.launch(host, variables={"STAND_IN_FAULT": "bypass"}, patience=IMPATIENT)
        self.assertIn("sent 0 bytes through Keel", self.expect_failures(plan, COUNTED, RECOVERED))

    def test_one_wrong_byte_fails(self) -> None:
        plan = self.launch(DRILLED, variables={"STAND_IN_FAULT": "corrupt"})
        self.assertIn("1 of 4099 bytes are wrong; byte 4098", self.expect_failures(plan, EXACT))

    def test_a_cut_that_cuts_nothing_fails_and_is_mended(self) -> None:
        notes = self.folder / "notes"
        with network.host_nics(f"echo cut $NIC >>{notes}", f"echo mend $NIC >>{notes}") as host:
            plan = self.launch(host, patience=1)
        self.assertIn("counted no recovery", self.expect_failures(plan, RECOVERED))
        self.assertEqual(notes.read_text(), "cut soft0\nmend soft0\n")

    def test_a_cut_command_that_fails_is_mended_too(self) -> None:
        mended = self.folder / "mended"
        with (
            self.assertRaises(subprocess.CalledProcessError),
            network.host_nics("false", f"touch {mended}") as host,
        ):
            self.launch(host)
        self.assertTrue(mended.exists())

    def test_a_job_that_hangs_leaves_a_snapshot(self) -> None:
        hang = "import time, keel_gpu.rank; keel_gpu.rank.main(lambda *_: time.sleep(600))"
        plan = self.launch(DRILLED, program=[sys.executable, "-B", "-c", hang], limit=0.2)
        self.assertIn("out of time", self.expect_failures(plan, ENDED))
        self.assertIn('"sessions"', plan.output(0).read_text())

    @unittest.skipUnless(importlib.util.find_spec("torch"), "PyTorch is not installed")
    def test_pytorch_on_gloo_is_exact_and_is_not_taken_for_keel(self) -> None:
        plan = self.launch(DRILLED, program=command.RANK_PROGRAM, patience=IMPATIENT, sizes=Plan.sizes)
        self.expect_failures(plan, CHANNELS, PROTOCOL, COUNTED, RECOVERED)

    def test_without_a_gpu_the_run_says_that_it_was_skipped(self) -> None:
        hidden = {**os.environ, "PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
        output = subprocess.check_output([ROOT / "gpu-tests/run"], env=hidden, text=True)
        self.assertRegex(output, r"^skipped: .*\n0 passed, 0 failed, 1 skipped\n$")

    def test_nccl_has_the_log_lines_and_the_settings_that_are_relied_on(self) -> None:
        common = [stand_in.NETWORK, *stand_in.CHANNELS, stand_in.SHARED_MEMORY]
        common += ["NCCL_HOSTID", "NCCL_ALLOC_P2P_NET_LL_BUFFERS", "NCCL_P2P_LL_THRESHOLD"]
        for release, protocol in ("2.21.5", stand_in.OLD_PROTOCOL), ("2.32.3", stand_in.PROTOCOL):
            path = subprocess.check_output([ROOT / "testbed/fetch-nccl", release], text=True).strip()
            with Path(path).open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as library:
                missing = [text for text in [*common, protocol] if library.find(text.encode()) < 0]
            self.assertEqual(missing, [], release)

    def test_only_a_nic_that_can_be_used_keeps_softverbs_out(self) -> None:
        usable = {
            "sys/class/infiniband_verbs/uverbs0/ibdev": "nic\n",
            "sys/class/infiniband/nic/node_type": "1: CA\n",
            "sys/class/infiniband/nic/ports/1/state": "4: ACTIVE\n",
            "dev/infiniband/uverbs0": "",
        }

        def has_nics(files: dict[str, str]) -> bool:
            root = Path(tempfile.mkdtemp(dir=self.folder))
            for name, text in files.items():
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_text(text)
            return network.host_has_nics(root)

        self.assertTrue(has_nics(usable))
        self.assertFalse(has_nics({}))
        self.assertFalse(has_nics({name: text for name, text in usable.items() if text}))
        self.assertFalse(has_nics({**usable, "sys/class/infiniband/nic/node_type": "4: RNIC\n"}))
        self.assertFalse(has_nics({**usable, "sys/class/infiniband/nic/ports/1/state": "1: DOWN\n"}))

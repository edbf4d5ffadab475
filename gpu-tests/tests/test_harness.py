"""Tests all of `make test-gpu` that needs no GPU, with real NCCL and the real plugin on softverbs."""

import importlib.util
import io
import os
import platform
import re
import subprocess
import sys
import tempfile
import unittest
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from unittest import mock

import corrupting
import gpu_host
import real_nccl

from keel_gpu import __main__ as command
from keel_gpu import evidence, job, network
from keel_gpu.__main__ import BUNDLE, LIBRARY, ROOT
from keel_gpu.plan import PROTOCOLS, Plan

NEWEST, OLDEST = "2.32.3", "2.21.5"
REAL_NCCL = [sys.executable, "-B", real_nccl.__file__]
ENDED, CHANNELS, PROTOCOL = "ran to the end", "every channel", "every collective"
EXACT, COUNTED, RECOVERED = "is exact", "counters", "recovered"
IMPATIENT = 0.3
SMALL = (1, 4099, 70_001)
DRILLED = network.Network([], cut=None)


class Harness(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.set_variables(NCCL_KEEL_QUERY_DIR=folder.name)

    def use_nccl(self, release: str = NEWEST) -> None:
        if platform.machine() != "x86_64":
            self.skipTest("the stand-in for CUDA runs only on x86-64")
        self.set_variables(**gpu_host.environment(self.folder, release))

    def set_variables(self, **variables: str) -> None:
        patch = mock.patch.dict(os.environ, variables)
        patch.start()
        self.addCleanup(patch.stop)

    def launch(
        self,
        host: network.Network,
        *,
        program: list[str] = REAL_NCCL,
        overrides: dict[str, str] | None = None,
        **changes: object,
    ) -> Plan:
        """softverbs plays the host's NICs, so only `host` may cut it. `overrides` win over the harness's."""
        plan = Plan(str(self.folder / "job"), str(LIBRARY), "Simple", 2, not host.cut, limit=120, sizes=SMALL)
        plan = replace(plan, **changes)
        with network.softverbs(BUNDLE, plan.protocol) as nics:
            environments = [{**each, **(overrides or {})} for each in nics.environments]
            self.statuses = job.run(plan, network.Network(environments, host.cut), program)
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
        self.use_nccl()
        self.set_variables(PATH="", **variables)
        with (
            mock.patch.multiple(command, RANK_PROGRAM=REAL_NCCL, count_gpus=lambda: 1),
            mock.patch.object(sys, "argv", ["run", "--softverbs", "--logs", str(self.folder), *options]),
            redirect_stdout(io.StringIO()) as output,
        ):
            return command.main(), output.getvalue()

    def test_each_protocol_passes_across_a_cut(self) -> None:
        status, output = self.run_command()
        self.assertEqual((status, output.splitlines()[-1]), (0, "48 passed, 0 failed, 0 skipped"), output)
        cut_nics = re.findall(r"both ranks recovered from the cut of soft([01])", output)
        for protocol, cut in zip(PROTOCOLS, cut_nics, strict=True):
            log = (self.folder / f"keel-{protocol}/nccl-0.log").read_text()
            self.assertRegex(log, rf"recovered after .* now on soft{1 - int(cut)}")

    def test_without_recovery_the_cut_fails_the_command(self) -> None:
        status, output = self.run_command("--protocol=Simple", NCCL_KEEL_RECOVERY="0", NCCL_IB_TIMEOUT="10")
        self.assertEqual((status, output.splitlines()[-1]), (1, "0 passed, 1 failed, 0 skipped"), output)
        self.assertIn("the proxy gave error 6", output)

    def test_real_nics_get_the_drill_and_it_must_recover_every_connection(self) -> None:
        self.use_nccl()
        with network.host_nics(None, None) as host:
            plan = self.launch(host)
        self.expect_failures(plan)
        self.expect_failures(replace(plan, protocol="LL"), PROTOCOL, "(LL) is in")
        log = plan.nccl_log(0)
        log.write_text(re.sub(r"\d+( of \d+ connections)", r"1\1", log.read_text()))
        self.expect_failures(plan, RECOVERED)
        log.write_text("")
        self.expect_failures(plan, CHANNELS, PROTOCOL, RECOVERED)

    def test_the_oldest_release_passes_and_its_protocol_is_read_from_a_number(self) -> None:
        self.use_nccl(OLDEST)
        plan = self.launch(DRILLED, protocol="LL")
        self.expect_failures(plan)
        self.expect_failures(replace(plan, protocol="Simple"), PROTOCOL)

    def go_around_keel(self, **overrides: str) -> str:
        self.use_nccl()
        plan = self.launch(DRILLED, overrides=overrides, patience=IMPATIENT)
        return self.expect_failures(plan, CHANNELS, COUNTED, RECOVERED)

    def test_traffic_on_another_network_fails(self) -> None:
        faults = self.go_around_keel(NCCL_NET="Socket")
        self.assertIn("used the networks ['Socket']", faults)
        self.assertIn("('send', 'NET/Socket')", faults)
        self.assertIn("sent 0 bytes through Keel", faults)

    def test_traffic_inside_one_host_fails_although_nccl_chose_keel(self) -> None:
        faults = self.go_around_keel(NCCL_HOSTID="one-host")
        self.assertNotIn("used the networks", faults)
        self.assertIn("has the channels [('', 'P2P')]", faults)

    def test_one_wrong_byte_fails(self) -> None:
        self.use_nccl()
        plan = self.launch(DRILLED, program=[sys.executable, "-B", corrupting.__file__])
        self.assertIn("1 of 4099 bytes are wrong; byte 4098", self.expect_failures(plan, EXACT))

    def test_a_cut_that_cuts_nothing_fails_and_is_mended(self) -> None:
        self.use_nccl()
        notes = self.folder / "notes"
        with network.host_nics(f"echo cut $NIC >>{notes}", f"echo mend $NIC >>{notes}") as host:
            plan = self.launch(host, patience=1)
        self.assertIn("counted no recovery", self.expect_failures(plan, RECOVERED))
        self.assertRegex(notes.read_text(), r"^cut (soft[01])\nmend \1\n$")

    def test_a_cut_command_that_fails_is_mended_too(self) -> None:
        self.use_nccl()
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

    def test_a_crash_is_named_although_long_stacks_follow(self) -> None:
        crash = "import os, keel_gpu.rank\ndef f(n, *_): f(n - 1) if n else os.abort()\n"
        crash += "keel_gpu.rank.main(lambda *_: f(30))"
        plan = self.launch(DRILLED, program=[sys.executable, "-B", "-c", crash])
        self.assertIn("Fatal Python error: Aborted", self.expect_failures(plan, ENDED))

    @unittest.skipUnless(importlib.util.find_spec("torch"), "PyTorch is not installed")
    def test_pytorch_on_gloo_is_exact_and_is_not_taken_for_keel(self) -> None:
        plan = self.launch(
            DRILLED, program=command.RANK_PROGRAM, gpus=0, patience=IMPATIENT, sizes=Plan.sizes
        )
        self.expect_failures(plan, CHANNELS, PROTOCOL, COUNTED, RECOVERED)

    def test_without_a_gpu_the_run_says_that_it_was_skipped(self) -> None:
        hidden = {**os.environ, "PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
        output = subprocess.check_output([ROOT / "gpu-tests/run"], env=hidden, text=True)
        self.assertRegex(output, r"^skipped: .*\n0 passed, 0 failed, 1 skipped\n$")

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

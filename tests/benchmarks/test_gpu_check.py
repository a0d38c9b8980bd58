"""The GPU check as a CPU dry run, and the runner that gives each of its probes a time limit."""

import itertools
import json
import math
import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import psutil
import pytest

from probes import runner
from probes.catalog import COMMANDS
from probes.probe import Probe
from support.helpers import wait_until

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
SAMPLE_PROBES = """
import os, subprocess, sys, threading
from probes.probe import SkipError

def passes(context):
    return {"answer": 42}

def fails(context):
    assert 1 == 2, "The sums differ."

def skips(context):
    raise SkipError("No such tool.")

def dies(context):
    os._exit(3)

def hangs(context):
    threading.Event().wait()

def leaves_a_detached_process(context):
    command = [sys.executable, "-c", "import signal; signal.pause()", str(context.folder / "run")]
    return {"pid": subprocess.Popen(command, start_new_session=True).pid}
"""


def read_results(path):
    return {record["probe"]: record for record in map(json.loads, path.read_text().splitlines())}


@pytest.fixture
def run_probes(tmp_path, monkeypatch):
    """Run sample probes, each given as its function's name and its options, and return the results file's records."""
    (tmp_path / "samples.py").write_text(SAMPLE_PROBES)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(runner, "_PRELOADED", [])

    def run(deadline=math.inf, **options_by_name):
        probes = [Probe(name, f"samples:{name}", **options) for name, options in options_by_name.items()]
        with (tmp_path / "results.jsonl").open("a") as file:
            runner.Runner("cpu", tmp_path, file, deadline).run(probes)
            return read_results(Path(file.name))  # Still open, so these lines were flushed.

    return run


def test_every_probe_is_reported_however_the_ones_before_it_end(run_probes):
    results = run_probes(hangs={"limit_seconds": 0.1}, dies={}, fails={}, skips={}, passes={})
    assert [record["status"] for record in results.values()] == ["timed out", "failed", "failed", "skipped", "passed"]
    assert "exit code 3" in results["dies"]["reason"]
    assert "The sums differ." in results["fails"]["reason"]
    assert "Traceback" in results["fails"]["log"]
    assert results["passes"]["metrics"] == {"answer": 42}


def test_probes_that_the_deadline_cuts_off_are_reported_as_not_run(run_probes):
    results = run_probes(deadline=time.monotonic(), passes={}, fails={})
    assert [record["status"] for record in results.values()] == ["not run", "not run"]


def test_a_probe_is_not_run_when_the_one_it_needs_has_failed(run_probes):
    assert run_probes(fails={}, passes={"after": "fails"})["passes"]["status"] == "not run"


def test_a_detached_process_does_not_outlive_its_probe(run_probes):
    pid = run_probes(leaves_a_detached_process={})["leaves_a_detached_process"]["metrics"]["pid"]
    wait_until(
        lambda: not any(each.pid == pid and each.info["cmdline"] for each in psutil.process_iter(["cmdline"])),
    )


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_probes_pass_their_cpu_dry_run_without_pytest(tmp_path):
    (tmp_path / "pytest.py").write_text("raise ImportError('A GPU machine need not have pytest.')")
    # The probes of one function differ only in their settings, which other tests vary. Its first two stand for all.
    by_function = defaultdict(list)
    for probe in itertools.chain(*COMMANDS.values()):
        by_function[probe.function].append(probe)
    probes = [probe for same_function in by_function.values() for probe in same_function[:2]]
    command = [sys.executable, BENCHMARKS / "gpu_check.py", *COMMANDS, "--device=cpu", "--time-factor=10"]
    command += ["--only", *(probe.name for probe in probes)]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr

    reasons_to_skip = {
        "kernels-": "no kernel applies",
        "host-syncs-": "3 steps ran",
        "-unsloth": "Unsloth is not installed",
        "-trl-liger": "TRL ran, and its first step matched ours",
    }
    results = read_results(tmp_path / "gpu-check.jsonl")
    assert results.keys() == {probe.name for probe in probes}
    for name, record in results.items():
        reason = next((reason for part, reason in reasons_to_skip.items() if part in name), "")
        assert record["status"] == ("skipped" if reason else "passed"), name
        assert reason in record["reason"], name

"""Run probes in order, each in its own process, within their time limits and an overall deadline."""

import contextlib
import importlib
import json
import multiprocessing
import multiprocessing.connection
import os
import pkgutil
import sys
import time
import traceback
from collections import deque
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TextIO

import psutil

from probes.probe import Context, Probe, Result, SkipError, packages_folder

_BLOCK_HUB_KERNELS = "probes.block_hub_kernels"
_PRELOADED = [
    _BLOCK_HUB_KERNELS,
    "probes.engine",
    "transformers.models.llama.modeling_llama",
    "peft",
    "bitsandbytes",
    "deepspeed",
    "trl.trainer.sft_trainer",
]
"""What a CPU dry run imports once for all its probes. A package that is not installed is passed over."""
_LOG_CHARACTERS_KEPT = 6000
_REASON_CHARACTERS_SHOWN = 300


@dataclass(frozen=True)
class _Job:
    probe: Probe
    folder: Path
    process: BaseProcess
    started_at: float
    ends_at: float


@dataclass
class Runner:
    device: str
    scratch: Path
    results_file: TextIO
    deadline: float
    """By `time.monotonic`."""
    time_factor: float = 1
    jobs: int = 1
    _running: list[_Job] = field(default_factory=list)
    _results: dict[str, Result] = field(default_factory=dict)

    def run(self, probes: Iterable[Probe]) -> dict[str, Result]:
        """Report every probe as soon as it ends, and return the results by the probes' names."""
        waiting = deque(probes)
        try:
            while waiting or self._running:
                while waiting and self._has_room_for(waiting[0]):
                    self._start(waiting.popleft())
                if self._running:
                    self._wait()
        finally:
            for job in self._running:
                _kill(job)
        return self._results

    def _has_room_for(self, probe: Probe) -> bool:
        others = [job.probe for job in self._running]
        if len(others) >= self.jobs or any(other.name == probe.after for other in others):
            return False
        # A CPU dry run's timings mean nothing, so its probes always share the machine.
        return not others or self.device == "cpu" or not any(each.exclusive for each in (probe, *others))

    def _start(self, probe: Probe) -> None:
        if time.monotonic() >= self.deadline:
            self._report(probe, Result("not run", reason="The deadline had passed."))
            return
        if probe.after and (earlier := self._results.get(probe.after, Result("not run"))).status != "passed":
            status = "skipped" if earlier.status == "skipped" else "not run"
            self._report(probe, Result(status, reason=f"It needs {probe.after} to pass first."))
            return
        folder = self.scratch / probe.name
        folder.mkdir()
        context = Context(self.device, folder, self.scratch / probe.after if probe.after else None)
        own_packages = packages_folder(self.scratch, probe.own_packages) if probe.own_packages else None
        # Forking after the imports saves a CPU dry run most of its time. CUDA does not survive a fork.
        processes = multiprocessing.get_context("forkserver" if self.device == "cpu" and not own_packages else "spawn")
        processes.set_forkserver_preload(_PRELOADED)
        process = processes.Process(target=_run_probe, args=(probe, context, own_packages))
        process.start()
        now = time.monotonic()
        ends_at = min(self.deadline, now + probe.limit_seconds * self.time_factor)
        self._running.append(_Job(probe, folder, process, now, ends_at))

    def _wait(self) -> None:
        """Wait until a probe ends or runs out of time, and report those that have."""
        timeout = min(job.ends_at for job in self._running) - time.monotonic()
        multiprocessing.connection.wait([job.process.sentinel for job in self._running], max(0, timeout))
        for job in list(self._running):
            is_alive = job.process.is_alive()
            if is_alive and time.monotonic() < job.ends_at:
                continue
            _kill(job)
            self._running.remove(job)
            if is_alive:
                limit = "the deadline" if job.ends_at == self.deadline else "its time limit"
                result = Result("timed out", reason=f"It was killed at {limit}.")
            elif job.process.exitcode == 0 and (job.folder / "result.json").exists():
                result = Result(**json.loads((job.folder / "result.json").read_text()))
            else:
                result = Result("failed", reason=f"Its process died with exit code {job.process.exitcode}.")
            log = "" if result.status in ("passed", "skipped") else _log_tail(job.folder)
            self._report(job.probe, result, time.monotonic() - job.started_at, log)

    def _report(self, probe: Probe, result: Result, seconds: float = 0, log: str = "") -> None:
        self._results[probe.name] = result
        record = {"probe": probe.name, "device": self.device, "seconds": round(seconds, 1), **asdict(result)}
        print(json.dumps(record | {"log": log}), file=self.results_file, flush=True)
        metrics = " ".join(f"{key}={value}" for key, value in result.metrics.items())
        details = metrics or " ".join(result.reason.split())[:_REASON_CHARACTERS_SHOWN]
        print(f"{result.status:<9} {probe.name:<38} {seconds:3.0f} s  {details}", flush=True)


def _run_probe(probe: Probe, context: Context, own_packages: Path | None) -> None:
    """Call a probe's function in this process, and leave its result and its output in its folder."""
    os.chdir(context.folder)
    if own_packages:
        sys.path.insert(0, str(own_packages))
        os.environ["PYTHONPATH"] = os.pathsep.join([str(own_packages), os.environ.get("PYTHONPATH", "")])
    with Path("output.log").open("w") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    try:
        importlib.import_module(_BLOCK_HUB_KERNELS)
        _require_device(context.device)
        result = Result("passed", pkgutil.resolve_name(probe.function)(context, **probe.arguments))
    except SkipError as error:
        result = Result("skipped", reason=str(error))
    except Exception as error:
        traceback.print_exc()
        result = Result("failed", reason=f"{type(error).__name__}: {error}")
    (context.folder / "result.json").write_text(json.dumps(asdict(result)))


def _require_device(device: str) -> None:
    if device == "cuda":
        import torch  # The runner's own process stays free of it.

        assert torch.cuda.is_available(), "torch finds no CUDA device. --device cpu does a dry run without one."


def _log_tail(folder: Path) -> str:
    """Return the end of a probe's output, and of the logs of the runs that it launched."""
    logs = sorted(folder.rglob("*.log"))
    return "\n".join(path.read_text(errors="replace")[-_LOG_CHARACTERS_KEPT:] for path in logs)


def processes_in(folder: Path) -> list[psutil.Process]:
    """Return the processes that were given a path inside `folder`, as a detached run is."""
    processes = psutil.process_iter(["cmdline"])
    return [each for each in processes if any(part.startswith(f"{folder}/") for part in each.info["cmdline"] or [])]


def _kill(job: _Job) -> None:
    """Kill a probe and all that it started, so that nothing is left holding the GPU."""
    started = processes_in(job.folder)
    if job.process.is_alive():
        with contextlib.suppress(psutil.NoSuchProcess):
            started += psutil.Process(job.process.pid).children(recursive=True)
        job.process.kill()
    for process in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    job.process.join(timeout=5)

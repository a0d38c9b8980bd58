"""Runs the engine as its detached parent: `python -m finetune_engine.runs.supervisor RUN COMMAND...`.

It turns signals and a nearing time limit into stop requests, since a forwarded signal would kill the engine in
mid-save. It starts a failed launch again where that can help, and records an end for an engine that could not.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time

import psutil

from finetune_engine.contract.errors import UNEXPECTED_TITLE, FinetuneError
from finetune_engine.contract.events import End, Error, Notice, Phase
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.hardware.platforms import detect_platform
from finetune_engine.runs.state import RunState

_POLL_SECONDS = 0.5
_SECONDS_TO_SAVE = 600
_LOG_TAIL_BYTES = 16000
_TORCHRUN_ROOT_CAUSE = re.compile(r"Root Cause.*?rank +: (?P<rank>\d+).*?exitcode +: (?P<status>-?\d+)", re.DOTALL)
_ERROR_LINE = re.compile(r"[\w.]*Error\b")
_LAUNCHER_ERROR = re.compile("CalledProcess|ChildFailed")
_SIGNALS_FROM_OUTSIDE = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


class _CrashError(FinetuneError):
    """The engine ended by itself without recording a cause, as it does on a segmentation fault."""


class Supervisor:
    """Watches over one run's engine, from its launch to its recorded end."""

    def __init__(self, folder: RunFolder, command: list[str]) -> None:
        self._folder = folder
        self._command = command
        self._state = RunState(folder)
        self._environment = dict(os.environ)
        self._platform = detect_platform()
        self._stop_at: float | None = None
        if self._platform and (ends_at := self._platform.ends_at):
            self._stop_at = ends_at - min(_SECONDS_TO_SAVE, (ends_at - time.time()) / 4)

    def run(self) -> None:
        """Launch the engine until it ends for good, and make sure that the event log says how it ended."""
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(signal_number, lambda *_: self._folder.request_stop())
        signal.signal(signal.SIGHUP, lambda *_: None)
        status = self._launch()
        while reason := self._prepare_retry(status):
            self._folder.emit(Notice(message=reason))
            self._folder.emit(Phase(name="Starting the engine", is_launch=True))
            status = self._launch()
        if not self._state.end:
            self._folder.release_disk_space()
            if not self._state.error:
                self._folder.emit(Error.of(explain_exit(self._folder, status)))
            self._folder.emit(End(status="failed"))

    def _launch(self) -> int:
        """Run the command once, and return its exit status."""
        folder = self._folder
        state = self._state
        was_silent = False
        folder.hang_marker.unlink(missing_ok=True)
        folder.kernels_marker.unlink(missing_ok=True)
        engine = subprocess.Popen(self._command, env=self._environment, start_new_session=True)
        while engine.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                engine.wait(_POLL_SECONDS)
            state.refresh()
            with contextlib.suppress(OSError):  # On a full disk, the engine still needs its parent.
                if (silence := state.silence_notice) and not was_silent:
                    folder.emit(Notice(message=silence))
                was_silent = bool(silence)
                self._stop_before_time_limit()
            if folder.has_request("kill"):
                _kill_descendants()
        return engine.returncode

    def _stop_before_time_limit(self) -> None:
        if self._platform and self._stop_at and time.time() > self._stop_at:
            self._stop_at = None
            self._folder.request_stop()
            self._folder.emit(
                Notice(message=f"{self._platform.name}'s time limit is near, so the run saves and stops.")
            )

    def _prepare_retry(self, status: int) -> str | None:
        """Apply a remedy for the last launch's failure, and return a notice of it, or None if there is none.

        Each remedy can be applied only so often, so the retries come to an end.
        """
        folder = self._folder
        fallback = folder.take_oom_fallback()
        if self._state.end or folder.stop_requested():
            return None
        if fallback:
            spec = folder.apply_oom_fallback(fallback)
            if spec.machines > 1:  # The other machines cannot be started from here.
                return None
            return f"{fallback.notice} It starts again from its last checkpoint."
        if folder.hang_marker.exists() and self._environment.get("NCCL_P2P_DISABLE") != "1":
            self._environment["NCCL_P2P_DISABLE"] = "1"
            return "The GPUs' first exchange hung, so the run starts again with NCCL_P2P_DISABLE=1."
        return self._switch_kernels_off(status)

    def _switch_kernels_off(self, status: int) -> str | None:
        """Set `kernels=off` if the launch used kernels and failed for no known cause, and return a notice of it."""
        folder = self._folder
        if not folder.kernels_marker.exists():
            return None
        error = self._state.error.as_exception() if self._state.error else explain_exit(folder, status)
        if not (error.title == UNEXPECTED_TITLE or isinstance(error, _CrashError)):
            return None
        try:
            spec = folder.read_spec()
            if spec.machines > 1:  # The other machines cannot be started from here, so the error names the setting.
                return None
            reason = "The engine failed unexpectedly while fused kernels were in use."
            folder.replace_spec(spec.replace({"kernels": "off"}), {"kernels": reason})
        except (FinetuneError, OSError):  # The run's end must still be recorded.
            return None
        return f"{reason} It starts again from its last checkpoint with kernels=off. {error.cause}"


def explain_exit(folder: RunFolder, status: int) -> FinetuneError:
    """Explain why an engine ended without recording a cause, from its exit status and the end of its log."""
    resume = f"`finetune-tui resume {folder.path}` continues from the last checkpoint."
    if folder.has_request("kill"):
        return FinetuneError("The run was ended by force", "It had no chance to save.", resume)
    if folder.hang_marker.exists():
        next_step = "Set NCCL_DEBUG=INFO and resume to see why, or resume on one GPU with --set devices=1."
        return FinetuneError("The devices cannot reach each other", "Their first exchange never ended.", next_step)

    with folder.log_file.open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        tail = log.read().decode(errors="replace").strip()
    lines = tail.splitlines() or [""]
    process = "The engine"
    # torchrun ends with a report on the rank that failed first. A lone engine's status is its own, and such a report
    # is then left from an earlier launch.
    if status > 0 and (root_cause := _TORCHRUN_ROOT_CAUSE.search(tail[tail.rfind("Root Cause") :])):
        process = f"Rank {root_cause['rank']}"
        status = int(root_cause["status"])
    if status == -signal.SIGKILL or "SIGKILL" in lines[-1]:
        return FinetuneError(f"{process} was killed", "Most likely the host ran out of RAM.", f"Free some. {resume}")
    cause = f"It exited with status {status}" + (f" ({signal.strsignal(-status)})." if status < 0 else ".")
    if errors := [line for line in lines if _ERROR_LINE.match(line) and not _LAUNCHER_ERROR.search(line)]:
        cause += f" {errors[-1][:300]}"
    title = f"{process} ended unexpectedly"
    next_step = f"Read {folder.log_file}. {resume}"
    if -status in _SIGNALS_FROM_OUTSIDE or "SignalException" in lines[-1]:  # The second is torchrun's own signal.
        return FinetuneError(title, cause, next_step)
    return _CrashError(title, cause, folder.with_kernel_advice(next_step))


def _kill_descendants() -> None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    Supervisor(RunFolder.at(sys.argv[1]), sys.argv[2:]).run()

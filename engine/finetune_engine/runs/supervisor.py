"""The detached parent of `accelerate launch`: `python -m finetune_engine.runs.supervisor RUN COMMAND...`.

It turns signals and a nearing time limit into stop requests, since a forwarded signal would kill the engine in
mid-save. It starts a failed launch again where that can help, and records an end for an engine that could not.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil

from finetune_engine.contract.events import End, Error, Notice, Phase
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.hardware.platforms import detect_platform
from finetune_engine.runs.post_mortem import explain_death
from finetune_engine.runs.state import RunState

_POLL_SECONDS = 0.5
_SECONDS_TO_SAVE = 600


class Supervisor:
    def __init__(self, folder: RunFolder, command: list[str]) -> None:
        self._folder, self._command, self._state = folder, command, RunState(folder)
        self._environment, self._platform = dict(os.environ), detect_platform()
        end = self._platform and self._platform.ends_at
        self._stop_at = end - min(_SECONDS_TO_SAVE, (end - time.time()) / 4) if end else None

    def run(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda *_: self._folder.request_stop())
        signal.signal(signal.SIGHUP, lambda *_: None)
        status = self._launch()
        while reason := self._prepare_retry():
            self._folder.emit(Notice(message=reason))
            self._folder.emit(Phase(name="Starting the engine", is_launch=True))
            status = self._launch()
        if not self._state.end:
            self._folder.release_reserve()
            if not self._state.error:
                self._folder.emit(Error.of(explain_death(self._folder, status)))
            self._folder.emit(End(status="failed"))

    def _launch(self) -> int:
        folder, state, was_silent = self._folder, self._state, False
        folder.hang_marker.unlink(missing_ok=True)
        engine = subprocess.Popen(self._command, env=self._environment, start_new_session=True)
        while engine.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                engine.wait(_POLL_SECONDS)
            state.refresh()
            with contextlib.suppress(OSError):  # On a full disk, the engine still needs its parent.
                if (silence := state.silence) and not was_silent:
                    folder.emit(Notice(message=silence))
                was_silent = bool(silence)
                self._mind_the_time()
            if folder.has_request("kill"):
                _kill_descendants()
        return engine.returncode

    def _mind_the_time(self) -> None:
        if self._platform and self._stop_at and time.time() > self._stop_at:
            self._stop_at = None
            self._folder.request_stop()
            self._folder.emit(
                Notice(message=f"{self._platform.name}'s time limit is near, so the run saves and stops.")
            )

    def _prepare_retry(self) -> str | None:
        """Why to launch again, if that can help. Each remedy is used up by being applied, so this comes to an end."""
        folder, retreat = self._folder, self._folder.take_oom_fallback()
        if self._state.end or folder.stop_requested():
            return None
        if retreat:
            is_alone = (
                folder.apply_oom_fallback(retreat).machines == 1
            )  # The other machines cannot be started from here.
            return f"{retreat.notice} It starts again from its last checkpoint." if is_alone else None
        if folder.hang_marker.exists() and self._environment.get("NCCL_P2P_DISABLE") != "1":
            self._environment["NCCL_P2P_DISABLE"] = "1"
            return "The cards' first exchange hung, so the run starts again with NCCL_P2P_DISABLE=1."
        return None


def _kill_descendants() -> None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    Supervisor(RunFolder.at(sys.argv[1]), sys.argv[2:]).run()

"""Starts and follows `doctor --full`, which takes a tiny model through a real launch on this machine's own devices.

The check has a process of its own. There it can move the caches and the list of runs to a scratch folder, and it
cleans up after itself however its front end ends.
"""

import subprocess
import sys
import tempfile
from typing import Self

from finetune_engine.contract.errors import FinetuneError
from finetune_engine.runs.doctor.report import CheckResult
from finetune_engine.util.processes import child_environment
from finetune_engine.util.progress import Progress
from finetune_engine.worker.protocol import Response

__all__ = ["CheckResult", "FullCheck"]


class FullCheck:
    """Starts the check's process at once, and follows it. `cancel` may come from any thread."""

    def __init__(self) -> None:
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `__exit__`
        self._process = subprocess.Popen(
            [sys.executable, "-m", "finetune_engine.runs.doctor"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            env=child_environment(),
            start_new_session=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()
        self._process.wait()
        assert self._process.stdout is not None
        self._process.stdout.close()
        self._stderr.close()

    def wait(self, progress: Progress) -> CheckResult:
        """Follow the check to its end, and return its result."""
        assert self._process.stdout is not None
        for line in self._process.stdout:
            response = Response.model_validate_json(line)
            if response.kind == "result":
                return CheckResult.model_validate(response.value)
            if response.kind == "error":
                raise response.as_error()
            progress(*response.value)
        status = self._process.wait()
        self._stderr.seek(0)
        last_line = self._stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
        cause = f"Its process ended with status {status}. {last_line}".strip()
        raise FinetuneError("The check did not finish", cause, "Run `finetune-tui doctor` for the quick checks.")

    def cancel(self) -> None:
        """Have the check end its runs and remove its scratch folder, which it does when its input is closed."""
        assert self._process.stdin is not None
        self._process.stdin.close()

"""The front end's side of the worker process, which holds the heavy libraries and the chat model."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from finetune_engine.contract.chat import Reply, Sampling
from finetune_engine.contract.errors import FinetuneError
from finetune_engine.contract.evaluation import EvalReport
from finetune_engine.contract.precision import PrecisionReport
from finetune_engine.contract.reports import DataReport, ModelFacts
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware import DeviceKind
from finetune_engine.util.processes import child_environment
from finetune_engine.util.progress import Progress, ignore_progress
from finetune_engine.worker.protocol import Request, Response

_SECONDS_TO_CLEAN_UP = 5
"""Only an export needs any, to remove what it has half written."""


class Worker:
    """Calls block, and are answered one at a time. `cancel` and `close` may come from any thread."""

    def __init__(self) -> None:
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `close`
        self._process = subprocess.Popen(
            [sys.executable, "-m", "finetune_engine.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            env=child_environment(),
            start_new_session=True,
        )
        self._one_call = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def read_log(self) -> str:
        """Return what the process has printed so far, which includes the traceback of any unexpected error."""
        if self._stderr.closed:
            return ""
        descriptor = self._stderr.fileno()
        # The process shares this file's offset, which `pread` leaves alone.
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def model_facts(self, spec: Spec, progress: Progress = ignore_progress) -> ModelFacts:
        progress("Reading the model's config", None)
        return ModelFacts.model_validate(self._call("model_facts", progress, spec=spec))

    def inspect(self, spec: Spec, show: int, progress: Progress = ignore_progress, preview: bool = False) -> DataReport:
        return DataReport.model_validate(self._call("inspect", progress, spec=spec, show=show, preview=preview))

    def compare_precisions(self, spec: Spec, progress: Progress) -> PrecisionReport:
        return PrecisionReport.model_validate(self._call("compare_precisions", progress, spec=spec))

    def try_libraries(self, kind: DeviceKind) -> str:
        return str(self._call("try_libraries", kind=kind))

    def build_tiny_model(self, folder: Path) -> None:
        self._call("build_tiny_model", folder=folder)

    def reply_from_export(self, folder: Path, prompt: str) -> str:
        """Return the greedy reply of a merged export that is loaded by transformers alone."""
        return str(self._call("reply_from_export", folder=folder, prompt=prompt))

    def log_in(self, token: str) -> None:
        self._call("log_in", token=token)

    def check_unchanged(self, folder: RunFolder, progress: Progress) -> None:
        progress("Checking the data and the base model", None)
        self._call("check_unchanged", progress, run=folder.path)

    def evaluate(
        self,
        folder: RunFolder,
        progress: Progress,
        data: str | None = None,
        rows: int | None = None,
        checkpoint: str | None = None,
    ) -> EvalReport:
        progress("Loading the model", None)
        result = self._call("evaluate", progress, run=folder.path, data=data, rows=rows, checkpoint=checkpoint)
        return EvalReport.model_validate(result)

    def export(self, folder: RunFolder, progress: Progress, **options: object) -> dict[str, Any]:
        """The options are those of `export_run`."""
        progress("Exporting", None)
        return dict(self._call("export", progress, None, run=folder.path, **options))

    def load_chat(
        self, folder: RunFolder, base: bool = False, progress: Progress = ignore_progress, checkpoint: str | None = None
    ) -> bool:
        """Returns whether the model continues plain text, as opposed to answering messages."""
        progress("Loading the model", None)
        return bool(self._call("load_chat", progress, run=folder.path, base=base, checkpoint=checkpoint))

    def reply(
        self,
        messages: list[dict[str, str]],
        on_text: Callable[[str], None],
        sampling: Sampling | None = None,
        base: bool = False,
    ) -> Reply:
        """Streams the text to `on_text`. With no `sampling`, it is greedy."""
        result = self._call("reply", ignore_progress, on_text, messages=messages, sampling=sampling or {}, base=base)
        return Reply.model_validate(result)

    def cancel(self) -> None:
        """End the request under way. A reply keeps what it has so far; any other request fails."""
        self._send(Request(operation="cancel"))

    def close(self) -> None:
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_CLEAN_UP)
        self._process.kill()
        self._process.wait()
        with self._one_call:
            for stream in (self._process.stdin, self._process.stdout, self._stderr):
                assert stream is not None
                with contextlib.suppress(OSError):
                    stream.close()

    def _send(self, request: Request) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError, ValueError):  # A dead worker is reported by the read that follows.
            self._process.stdin.write(request.model_dump_json().encode() + b"\n")
            self._process.stdin.flush()

    def _call(
        self,
        operation: str,
        progress: Progress = ignore_progress,
        on_text: Callable[[str], None] | None = None,
        /,
        **arguments: object,
    ) -> Any:
        assert self._process.stdout is not None
        with self._one_call:
            self._send(Request(operation=operation, arguments=arguments))
            while not self._process.stdout.closed and (line := self._process.stdout.readline()).endswith(b"\n"):
                response = Response.model_validate_json(line)
                if response.kind == "result":
                    return response.value
                if response.kind == "error":
                    raise response.as_error()
                if response.kind == "progress":
                    progress(*response.value)
                elif on_text:
                    on_text(response.value)
            raise self._death()

    def _death(self) -> FinetuneError:
        status = self._process.wait()
        last_words = self.read_log().strip().rpartition("\n")[2][-300:]
        return FinetuneError(
            "The helper process ended",
            "It was killed, most likely for lack of RAM." if status == -9 else f"Its status was {status}. {last_words}",
            "Try again. If it recurs, free some memory or reinstall finetune-tui.",
        )

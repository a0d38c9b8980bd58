"""The front end's side of the worker process, which holds the heavy libraries and the chat model."""

import contextlib
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import Any, Self

from finetune_engine.errors import FinetuneError
from finetune_engine.folder import RunFolder
from finetune_engine.precision import PrecisionReport
from finetune_engine.protocol import Progress, Request, Response, ignore_progress
from finetune_engine.reports import DataReport, ModelFacts
from finetune_engine.runs.processes import child_environment
from finetune_engine.spec import Spec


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

    def model_facts(self, spec: Spec, progress: Progress = ignore_progress) -> ModelFacts:
        progress("Reading the model's config", None)
        return ModelFacts.model_validate(self._call(Request(operation="model_facts", arguments=_of(spec)), progress))

    def inspect(self, spec: Spec, show: int, progress: Progress = ignore_progress, preview: bool = False) -> DataReport:
        request = Request(operation="inspect", arguments=_of(spec) | {"show": show, "preview": preview})
        return DataReport.model_validate(self._call(request, progress))

    def compare_precisions(self, spec: Spec, progress: Progress) -> PrecisionReport:
        request = Request(operation="compare_precisions", arguments=_of(spec))
        return PrecisionReport.model_validate(self._call(request, progress))

    def load_chat(self, folder: RunFolder, base: bool, progress: Progress = ignore_progress) -> bool:
        """Returns whether the model continues plain text, as opposed to answering messages."""
        progress("Loading the model", None)
        request = Request(operation="load_chat", arguments={"run": str(folder.path), "base": base})
        return bool(self._call(request, progress))

    def reply(self, messages: list[dict[str, str]], on_text: Callable[[str], None]) -> list[str]:
        """Streams the reply to `on_text`, and returns any notices about it."""
        request = Request(operation="reply", arguments={"messages": messages})
        return list(self._call(request, ignore_progress, on_text))

    def cancel(self) -> None:
        """End the request under way. A reply keeps what it has so far; any other request fails."""
        self._send(Request(operation="cancel"))

    def close(self) -> None:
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

    def _call(self, request: Request, progress: Progress, on_text: Callable[[str], None] | None = None) -> Any:
        assert self._process.stdout is not None
        with self._one_call:
            self._send(request)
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
        status, last_words = self._process.wait(), ""
        if not self._stderr.closed:
            self._stderr.seek(0)
            last_words = self._stderr.read().decode(errors="replace").strip().rpartition("\n")[2][-300:]
        return FinetuneError(
            "The helper process ended",
            "It was killed, most likely for lack of RAM." if status == -9 else f"Its status was {status}. {last_words}",
            "Try again. If it recurs, free some memory or reinstall finetune-tui.",
        )


def _of(spec: Spec) -> dict[str, Any]:
    return {"spec": spec.model_dump(mode="json")}

"""The requests that a worker answers. Arguments and results are JSON values.

The trainer takes seconds to import, so only the requests that need it do so.
"""

import gc
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune_engine.contract.chat import Sampling
from finetune_engine.contract.errors import FinetuneError
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import Spec
from finetune_engine.data.loading import load_data, load_renderer
from finetune_engine.data.prepare import prepare, prepare_eval_data
from finetune_engine.data.report import describe
from finetune_engine.hardware import DeviceKind
from finetune_engine.model.facts import describe_model
from finetune_engine.model.hub_login import log_in
from finetune_engine.util.progress import throttled
from finetune_engine.worker.protocol import Response

if TYPE_CHECKING:
    from finetune_engine.infer.run_models import RunModels


class Operations:
    def __init__(self, send: Callable[[Response], None], cancelled: threading.Event) -> None:
        self._send, self._cancelled = send, cancelled
        self._report = throttled(lambda *value: send(Response(kind="progress", value=value)), seconds=0.1)
        self._models: RunModels | None = None

    def _progress(self, name: str, fraction: float | None) -> None:
        if self._cancelled.is_set():
            raise FinetuneError("Cancelled", f"{name} was cancelled.", "Ask again to finish it.")
        self._report(name, fraction)

    def model_facts(self, spec: dict[str, Any]) -> dict[str, Any]:
        return describe_model(Spec.model_validate(spec)).model_dump()

    def inspect(self, spec: dict[str, Any], show: int, preview: bool) -> dict[str, Any]:
        settings = Spec.model_validate(spec)
        renderer, limit = load_renderer(settings, self._progress)
        prepared = prepare(settings, renderer, limit, self._progress, preview=preview)
        if settings.eval_data and not preview:  # So that a mistake in it is found before a run starts.
            prepare_eval_data(settings, renderer, prepared.max_length, self._progress)
        return describe(prepared, settings, renderer, show).model_dump()

    def compare_precisions(self, spec: dict[str, Any]) -> dict[str, Any]:
        from finetune_engine.train.precision_trials import compare_precisions

        return compare_precisions(Spec.model_validate(spec), self._progress).model_dump()

    def try_libraries(self, kind: DeviceKind) -> str:
        from finetune_engine.worker.self_test import try_libraries

        return try_libraries(kind)

    def build_tiny_model(self, folder: str) -> None:
        from finetune_engine.model.tiny import build_model

        build_model(Path(folder))

    def reply_from_export(self, folder: str, prompt: str) -> str:
        from finetune_engine.worker.exported import reply_from_export

        return reply_from_export(folder, prompt)

    def log_in(self, token: str) -> None:
        log_in(token)

    def check_unchanged(self, run: str) -> None:
        from finetune_engine.train.state import check_unchanged, learnt_from

        spec = (folder := RunFolder.open(run)).read_spec()
        check_unchanged(folder, learnt_from(spec, load_data(spec, self._progress)[1]))

    def evaluate(self, run: str, data: str | None, rows: int | None, checkpoint: str | None) -> dict[str, Any]:
        from finetune_engine.infer.evaluate import evaluate

        return evaluate(RunFolder.open(run), data, rows, checkpoint, self._progress).model_dump()

    def export(self, run: str, **options: Any) -> dict[str, Any]:
        from finetune_engine.export import export_run

        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Unwinds, which removes what is half written.
        try:
            return export_run(RunFolder.open(run), progress=self._progress, **options)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def load_chat(self, run: str, base: bool, checkpoint: str | None) -> bool:
        from finetune_engine.infer.run_models import RunModels

        self._models = None  # Frees the last model before the next is loaded.
        gc.collect()
        self._models = RunModels(RunFolder.open(run), checkpoint, self._progress)
        with self._models.using(base):
            return self._models.continues_text

    def reply(self, messages: list[dict[str, str]], sampling: dict[str, Any], base: bool) -> dict[str, Any]:
        from finetune_engine.infer.chat import reply

        def write(text: str) -> None:
            self._send(Response(kind="text", value=text))

        assert self._models is not None
        return reply(
            self._models, messages, write, self._cancelled, Sampling.model_validate(sampling), base
        ).model_dump()

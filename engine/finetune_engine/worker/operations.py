"""The requests that a worker answers. Arguments and results are JSON values."""

import threading
from collections.abc import Callable
from typing import Any

from finetune_engine.data.prepare import prepare, prepare_eval_data
from finetune_engine.data.render import Renderer
from finetune_engine.data.report import describe
from finetune_engine.errors import FinetuneError
from finetune_engine.folder import RunFolder
from finetune_engine.infer.chat import Chat
from finetune_engine.models.facts import context_length, describe_model, load_config
from finetune_engine.models.files import fetch_tokenizer
from finetune_engine.protocol import Response, throttled
from finetune_engine.spec import Spec


class Operations:
    def __init__(self, send: Callable[[Response], None], cancelled: threading.Event) -> None:
        self._send, self._cancelled = send, cancelled
        self._report = throttled(lambda *value: send(Response(kind="progress", value=value)), seconds=0.1)
        self._chat: Chat | None = None

    def _progress(self, name: str, fraction: float | None) -> None:
        if self._cancelled.is_set():
            raise FinetuneError("Cancelled", f"{name} was cancelled.", "Ask again to finish it.")
        self._report(name, fraction)

    def model_facts(self, spec: dict[str, Any]) -> dict[str, Any]:
        return describe_model(Spec.model_validate(spec)).model_dump()

    def inspect(self, spec: dict[str, Any], show: int, preview: bool) -> dict[str, Any]:
        settings = Spec.model_validate(spec)
        files = fetch_tokenizer(settings, self._progress)
        limit = context_length(load_config(settings, files))
        renderer = Renderer.load(files.path, settings)
        prepared = prepare(settings, renderer, limit, self._progress, preview=preview)
        if settings.eval_data and not preview:  # So that a mistake in it is found before a run starts.
            prepare_eval_data(settings, renderer, prepared.max_length, self._progress)
        return describe(prepared, settings, renderer, show).model_dump()

    def compare_precisions(self, spec: dict[str, Any]) -> dict[str, Any]:
        from finetune_engine.train.precision_trials import compare_precisions  # Nothing else here needs the trainer.

        return compare_precisions(Spec.model_validate(spec), self._progress).model_dump()

    def load_chat(self, run: str, base: bool) -> bool:
        self._chat = None  # Frees the last model before the next is loaded.
        self._chat = Chat.load(RunFolder.open(run), base, self._progress)
        return self._chat.continues_text

    def reply(self, messages: list[dict[str, str]]) -> list[str]:
        assert self._chat is not None
        return self._chat.reply(messages, lambda text: self._send(Response(kind="text", value=text)), self._cancelled)

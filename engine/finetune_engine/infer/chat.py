"""Streamed, greedy replies from a run's model, prompted with the tokens that it was trained on."""

import threading
from collections.abc import Callable
from typing import Any, Self

import torch
import transformers

from finetune_engine.data.records import Message
from finetune_engine.data.render import Renderer
from finetune_engine.errors import FinetuneError, InputError
from finetune_engine.folder import RunFolder
from finetune_engine.models.facts import context_length, load_config
from finetune_engine.models.files import ModelFiles, fetch_weights
from finetune_engine.models.result import ResultNote
from finetune_engine.models.weights import DTYPES, freest_device, load_weights
from finetune_engine.protocol import Progress
from finetune_engine.spec import Spec
from finetune_engine.units import plural

_MAX_REPLY_TOKENS = 1024
_MAX_CONTINUATION_TOKENS = 128
"""Plain text has no natural place to stop."""


class Chat:
    def __init__(self, model: Any, renderer: Renderer, continues_text: bool) -> None:
        self._model, self._renderer, self.continues_text = model, renderer, continues_text
        self._limit = context_length(model.config) or 2**31

    @classmethod
    def load(cls, folder: RunFolder, base: bool, progress: Progress) -> Self:
        spec = folder.read_spec()
        folder.require_model()
        try:
            model = _load_model(spec, folder, base, progress)
        except torch.OutOfMemoryError:
            raise FinetuneError(
                "The model does not fit the GPU", "Too little memory is free.", "Close what else is using the card."
            ) from None
        renderer = Renderer.load(folder.model_dir, spec)
        return cls(model, renderer, continues_text=ResultNote.read(folder.model_dir).data_format == "text")

    def reply(self, messages: list[Message], on_text: Callable[[str], None], cancelled: threading.Event) -> list[str]:
        """Stream the next reply, and return notices about it."""
        prompt, notices = self._prompt(messages)
        room = min(_MAX_CONTINUATION_TOKENS if self.continues_text else _MAX_REPLY_TOKENS, self._limit - len(prompt))
        stream = _TextStream(self._renderer, prompt, self.continues_text, on_text)
        ids = torch.tensor([prompt], device=self._model.device)
        written = self._model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            num_beams=1,
            use_cache=True,
            max_new_tokens=room,
            eos_token_id=self._renderer.stop_ids,
            pad_token_id=self._renderer.stop_ids[0],
            streamer=stream,
            stopping_criteria=[lambda *_, **__: torch.tensor([cancelled.is_set()], device=ids.device)],
        )[0, len(prompt) :].tolist()
        if len(written) == room and written[-1] not in self._renderer.stop_ids and not self.continues_text:
            notices.append(f"The reply was cut off after {room:,} tokens.")
        return notices

    def _prompt(self, messages: list[Message]) -> tuple[list[int], list[str]]:
        """As much of the conversation as leaves room for a reply."""
        starts = [len(messages) - 1] if self.continues_text else range(0, len(messages), 2)
        for start in starts:
            if self.continues_text:
                ids = self._renderer.text_ids(messages[-1]["content"])
            else:
                ids = self._renderer.prompt_ids(messages[start:])
            if len(ids) <= self._limit * 3 // 4 or (start == starts[-1] and len(ids) < self._limit):
                forgotten = 0 if self.continues_text else start // 2
                return ids, [f"The first {plural(forgotten, 'exchange')} no longer fit."] if forgotten else []
        cause = f"It has {len(ids):,} tokens, and the model handles {self._limit:,}."
        raise InputError("The message is too long", cause, "Shorten it.")


def _load_model(spec: Spec, folder: RunFolder, base: bool, progress: Progress) -> Any:
    device = freest_device()
    dtype = torch.float32 if device.type == "cpu" else DTYPES[spec.precision]
    is_whole = spec.method == "full" and not base
    files = ModelFiles(folder.model_dir, None) if is_whole else fetch_weights(spec, progress)
    model = load_weights(spec, str(files.path), load_config(spec, files), dtype, device, progress)
    # The base's own settings may hold a repetition penalty, which would count against the end token.
    model.generation_config = transformers.GenerationConfig()
    if not (is_whole or base):
        import peft

        model = peft.PeftModel.from_pretrained(model, str(folder.model_dir), torch_device=str(device))
    return model.eval()


class _TextStream(transformers.generation.BaseStreamer):  # type: ignore[misc]
    """Turns generated tokens into text, without the template's framing and never in mid-character."""

    def __init__(self, renderer: Renderer, prompt: list[int], is_text: bool, on_text: Callable[[str], None]) -> None:
        self._renderer, self._on_text = renderer, on_text
        # A continuation is decoded after its prompt, since some tokenizers drop a first word's space.
        self._ids = list(prompt) if is_text else []
        lead = prompt if is_text else renderer.text_ids(renderer.template.lead)
        self._lead = renderer.decode(lead, skip_special=True)
        self._is_text, self._seen_prompt, self._sent = is_text, False, 0

    def put(self, value: torch.Tensor) -> None:
        if self._seen_prompt:
            self._ids += [token for token in value.tolist() if token not in self._renderer.stop_ids]
            self._flush(final=False)
        self._seen_prompt = True

    def end(self) -> None:
        self._flush(final=True)

    def _flush(self, final: bool) -> None:
        text = self._renderer.decode(self._ids, skip_special=True)
        if not final and (text.endswith("\ufffd") or self._lead.startswith(text)):
            return
        text = text.removeprefix(self._lead)
        if len(text) > self._sent:
            self._on_text(text[self._sent :])
            self._sent = len(text)

"""Answers many prompts at once: as free text, as one of a classifier's labels, or as JSON."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from finetune_engine.data.tasks import TaskFacts
from finetune_engine.infer.generation.engine import create_engine
from finetune_engine.infer.generation.json_grammar import JsonGrammars
from finetune_engine.infer.generation.labels import LabelRequest, LabelTrie
from finetune_engine.infer.generation.requests import TextRequest
from finetune_engine.infer.run_models import RunModels
from finetune_engine.model.causal_lm import CausalLM
from finetune_engine.model.generate import max_context

OnProgress = Callable[[float], None]
Prompts = Sequence[list[int]]


class Answer(NamedTuple):
    text: str
    has_stopped: bool
    """Whether the reply came to its own end, and was not cut off."""
    confidence: float | None = None
    reply_ids: Sequence[int] = ()


class Answerer:
    """Gives a model's greedy answers, in the order of the prompts. Each prompt must leave `min_reply_room` tokens."""

    def __init__(self, models: RunModels, model: CausalLM, facts: TaskFacts) -> None:
        self._models = models
        self._model = model
        self._facts = facts
        self._engine = create_engine(model)
        self._trie = LabelTrie.of(facts.label_tokens)

    @property
    def min_reply_room(self) -> int:
        json_opening = self._json_opening_ids if self._facts.task == "extraction" else []
        return max(self._trie.height, len(json_opening) + 1)

    def as_text(self, prompts: Prompts, max_new_tokens: int, on_progress: OnProgress) -> list[Answer]:
        stop_ids = self._models.stop_ids
        requests = [TextRequest(ids, self._reply_room(ids, max_new_tokens), stop_ids) for ids in prompts]
        return self._answer(requests, on_progress)

    def as_json(self, prompts: Prompts, max_new_tokens: int, on_progress: OnProgress) -> list[Answer]:
        """Return replies that are valid JSON if they have stopped. The text that would precede it is left out."""
        requests = []
        for ids in ([*prompt, *self._json_opening_ids] for prompt in prompts):
            matcher = self._grammars.matcher({"type": self._facts.json_type})
            room = self._reply_room(ids, max_new_tokens)
            requests.append(TextRequest(ids, room, self._models.stop_ids, matcher=matcher))
        return self._answer(requests, on_progress)

    def as_labels(self, prompts: Prompts, on_progress: OnProgress) -> list[LabelRequest]:
        """Return finished requests, which give their label, and its confidence at any temperature."""
        # An evaluated prompt has room for its own label, which may be shorter than the longest.
        longest_prompt = max_context(self._model) - self._trie.height
        requests = [LabelRequest(ids[-longest_prompt:], self._trie) for ids in prompts]
        self._engine.run(requests, on_progress)
        return requests

    def as_other_labels(self, prompts: Prompts, labels: Sequence[str], on_progress: OnProgress) -> list[str]:
        """Return each prompt's likeliest label other than the given one."""
        firsts = zip(self.as_labels(prompts, on_progress), labels, strict=True)
        requests = [
            (request.runner_up() or request) if request.label == label else request for request, label in firsts
        ]
        self._engine.run(requests, on_progress)
        return [request.label for request in requests]

    def _answer(self, requests: list[TextRequest], on_progress: OnProgress) -> list[Answer]:
        self._engine.run(requests, on_progress)
        reply_text = self._models.renderer.reply_text
        stop_ids = self._models.stop_ids
        return [Answer(reply_text(one.reply_ids, stop_ids), one.has_stopped, None, one.reply_ids) for one in requests]

    def _reply_room(self, prompt_ids: list[int], max_new_tokens: int) -> int:
        return min(max_new_tokens, max_context(self._model) - len(prompt_ids))

    @cached_property
    def _json_opening_ids(self) -> list[int]:
        renderer = self._models.renderer
        return renderer.reply_start_ids(renderer.template.reply_prefix + self._facts.code_fence)

    @cached_property
    def _grammars(self) -> JsonGrammars:
        return JsonGrammars(self._models.renderer.tokenizer, self._model.text_config.vocab_size, self._models.stop_ids)

"""Answers prompts as free text, as one of a classifier's labels, or as JSON, in the same way for every command."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from finetune_engine.contract.inference import Sampling
from finetune_engine.data.rendering.reasoning import ReplyFormat, ReplyParts, without_start_of
from finetune_engine.infer.generation.engine import Engine, create_engine
from finetune_engine.infer.generation.json_grammar import json_matcher
from finetune_engine.infer.generation.labels import LabelRequest, LabelTrie
from finetune_engine.infer.generation.requests import GREEDY, Request, TextRequest
from finetune_engine.infer.generation.sampling import Choice, TokenRule
from finetune_engine.infer.run_models import RunModels
from finetune_engine.model.causal_lm import CausalLM
from finetune_engine.model.generate import max_context
from finetune_engine.tasks import task_named
from finetune_engine.tasks.base import Answer, TaskFacts

OnProgress = Callable[[float], None]
Prompts = Sequence[list[int]]
HeldRequest = LabelRequest | TextRequest
AnswerAfter = Callable[[list[int]], HeldRequest]
"""Makes the request for an answer that goes on from these tokens."""

_CONTEXT_TOKENS = 8


class ReasoningFirst(Request):
    """Lets a model reason freely before it gives an answer that is held to labels or to JSON.

    Reasoning that stops unclosed, or runs out of tokens, is closed for the model, so an answer always follows.
    """

    adds_one_token = False

    def __init__(self, reasoning: TextRequest, answer_room: int, answer_after: AnswerAfter, models: RunModels) -> None:
        """The answer, with the closing mark, fits `answer_room`."""
        super().__init__(reasoning.prompt_ids, reasoning.max_new_tokens + answer_room)
        self.reasoning = reasoning
        self.answer: HeldRequest | None = None
        self._answer_after = answer_after
        self._renderer = models.renderer
        self._stop_ids = models.stop_ids

    def next_rule(self) -> TokenRule:
        return (self.answer or self.reasoning).next_rule()

    def advance(self, choice: Choice) -> None:
        if self.answer:
            self.answer.advance(choice)
        else:
            self._reason(choice)
        self.reply_ids = (self.answer or self.reasoning).ids[len(self.prompt_ids) :]
        if self.answer and self.answer.is_finished:
            self.is_finished = True

    def _reason(self, choice: Choice) -> None:
        has_stopped = choice.token in self._stop_ids
        if not has_stopped:
            self.reasoning.advance(choice)
        reply_format = self._renderer.template.reply_format
        ending = self._renderer.ending(self.reasoning.reply_ids)
        if has_stopped or self.reasoning.is_finished or reply_format.marks.closing.strip() in ending:
            closing_ids = self._renderer.reply_start_ids(reply_format.reasoning_end(ending))
            self.answer = self._answer_after(self.reasoning.ids + closing_ids)


@dataclass(frozen=True)
class PendingAnswer:
    """A request for an engine, and the way to read its reply at any time."""

    request: HeldRequest | ReasoningFirst
    models: RunModels
    continues_text: bool = False
    temperature: float | None = None
    """The confidence is scaled by it. Without it, the answer has none."""
    is_label: bool = False
    finalise: Callable[[str], str] | None = None
    """Makes the answer of the whole reply. Until that is there, none of it is given out."""

    @property
    def answering(self) -> HeldRequest | None:
        """The request that writes the answer, which is None while the model still reasons for it."""
        return self.request.answer if isinstance(self.request, ReasoningFirst) else self.request

    @property
    def has_stopped(self) -> bool:
        answering = self.answering
        if isinstance(answering, LabelRequest):
            return answering.has_label
        return answering is not None and answering.has_stopped

    def parts(self) -> ReplyParts:
        """Return the reply so far."""
        if isinstance(self.request, ReasoningFirst):
            reasoning = self._read(self.request.reasoning).reasoning
            return ReplyParts(reasoning, self._read(self.answering).answer if self.answering else "")
        parts = self._read(self.request)
        if self.finalise:
            return ReplyParts(parts.reasoning, self.finalise(parts.answer) if self.has_stopped else "")
        return parts

    def answer(self) -> Answer:
        reasoning, text = self.parts()
        confidence = None
        if self.temperature and self.answering and self.has_stopped:
            confidence = round(self.answering.confidence(self.temperature), 4)
        return Answer(text, self.has_stopped, confidence, self.request.reply_ids, reasoning)

    def _read(self, request: HeldRequest) -> ReplyParts:
        renderer = self.models.renderer
        stop_ids = self.models.stop_ids
        if isinstance(request, LabelRequest):
            return ReplyParts("", request.label if request.has_label else "")
        if not self.continues_text:
            return renderer.reply_parts(request.reply_ids, stop_ids, request.prompt_ids)
        # A continuation is decoded after its prompt's end, since some tokenizers drop the space before a first word.
        context = request.prompt_ids[-_CONTEXT_TOKENS:]
        text = renderer.whole_reply(context + request.reply_ids, stop_ids)
        return ReplyParts("", text.removeprefix(renderer.whole_reply(context, stop_ids)))


class Answerer:
    """Asks one model. A prompt may have up to `max_prompt_length` tokens.

    A `start_` method prepares one answer for any engine. The others finish many greedily, in the order of the prompts.
    """

    def __init__(self, models: RunModels, model: CausalLM, facts: TaskFacts) -> None:
        self.models = models
        self._model = model
        self._renderer = models.renderer
        self.context_length = max_context(model)
        self.facts = facts
        self.task = task_named(facts.task)
        self.schema = self.task.json_schema(facts)
        self.temperature: float | None = None
        """Calibration finds it. Until then, answers have no confidence."""

    @property
    def is_held(self) -> bool:
        """Whether the task holds replies to its labels or to JSON."""
        return self.facts.info.has_labels or self.schema is not None

    @property
    def default_reply_tokens(self) -> int:
        """The limit for a caller that sets none. No reply that `answer` would finish is cut off by it."""
        own = self.models.default_reply_tokens
        if self.is_held:
            return self.facts.reply_limit
        return own if self.models.continues_text else max(own, self.facts.reply_limit)

    @cached_property
    def max_prompt_length(self) -> int:
        """The longest prompt that leaves room for an answer."""
        if not self.is_held:
            return self.context_length - 1
        answer_room = self._trie.height if self.facts.info.has_labels else len(self._json_opening_ids) + 1
        return self.context_length - self._marks_room - answer_room

    def start(self, prompt: list[int], max_new_tokens: int, sampling: Sampling = GREEDY) -> PendingAnswer:
        """Prepare the answer that the task calls for. A label is always the likeliest one, and is never cut off."""
        if self.schema is not None:
            return self.start_json(prompt, max_new_tokens, sampling)
        if not self.facts.info.has_labels:
            return self.start_text(prompt, max_new_tokens, sampling)
        # An evaluated prompt has room for its own label, which may be shorter than the longest.
        prompt = prompt[-self.max_prompt_length :]
        trie = self._trie
        pending = self._start_held(prompt, max_new_tokens, sampling, trie.height, lambda ids: LabelRequest(ids, trie))
        return replace(pending, is_label=True, temperature=self.temperature)

    def as_prediction(self, pending: PendingAnswer, text: str) -> PendingAnswer:
        """Return an answer to this text that reads as `predict` would write it."""
        if not self.task.tidies_replies:
            return pending
        return replace(pending, finalise=lambda reply: str(self.prediction(text, reply)))

    def prediction(self, text: str, reply: str) -> str | float:
        return self.task.prediction(text, self.task.tidied(self.facts, text, reply.strip()))

    def start_text(
        self, prompt: list[int], max_new_tokens: int, sampling: Sampling = GREEDY, is_raw: bool = False
    ) -> PendingAnswer:
        """Prepare a free reply. A raw prompt is continued as plain text, with no regard to the chat template."""
        request = TextRequest(prompt, self._reply_room(prompt, max_new_tokens), self.models.stop_ids, sampling)
        return PendingAnswer(request, self.models, is_raw or self.models.continues_text)

    def start_json(
        self,
        prompt: list[int],
        max_new_tokens: int,
        sampling: Sampling = GREEDY,
        schema: Mapping[str, object] | None = None,
        is_raw: bool = False,
    ) -> PendingAnswer:
        """Prepare a reply that is valid JSON if it stops. The text that would precede it is left out."""
        stop_ids = self.models.stop_ids
        wanted = self.schema or {"type": "object"} if schema is None else schema
        matcher = json_matcher(wanted, self._renderer.tokenizer, self._model.text_config.vocab_size, stop_ids)

        def request(ids: list[int]) -> TextRequest:
            return TextRequest(ids, self._reply_room(ids, max_new_tokens), stop_ids, sampling, matcher)

        if is_raw or self.models.continues_text:
            return PendingAnswer(request(prompt), self.models, continues_text=True)
        opening = self._json_opening_ids
        pending = self._start_held(
            prompt, max_new_tokens, sampling, len(opening) + 1, lambda ids: request(ids + opening)
        )
        return replace(pending, temperature=self.temperature if self.schema is not None else None)

    def _start_held(
        self, prompt: list[int], max_new_tokens: int, sampling: Sampling, answer_room: int, answer_after: AnswerAfter
    ) -> PendingAnswer:
        """Prepare an answer that follows reasoning if the run was trained to reason, and else an empty block."""
        ending = self._renderer.ending(prompt)
        room = self.context_length - len(prompt)
        reasoning_room = min(max_new_tokens, room - self._marks_room - answer_room + 1)
        request: HeldRequest | ReasoningFirst
        if self.is_held and self.facts.reasons and not self._format.is_closed_by(ending):
            prompt = prompt + self._renderer.reply_start_ids(self._format.reasoning_start(ending))
            reasoning = TextRequest(prompt, reasoning_room, self.models.stop_ids, sampling)
            answer_room = self._reply_room(prompt, 2 * max_new_tokens + self._marks_room + answer_room) - reasoning_room
            request = ReasoningFirst(reasoning, answer_room, answer_after, self.models)
        else:
            request = answer_after(prompt + self._renderer.reply_start_ids(self._format.answer_start(ending)))
        return PendingAnswer(request, self.models)

    def finish(self, pending: Sequence[PendingAnswer], on_progress: OnProgress) -> list[Answer]:
        self._engine.run([one.request for one in pending], on_progress)
        return [one.answer() for one in pending]

    def answer(self, prompts: Prompts, on_progress: OnProgress) -> list[Answer]:
        """Return the answers that the task calls for."""
        limit = self.facts.reply_limit if self.facts.info.has_replies else self.models.default_reply_tokens
        return self.finish([self.start(ids, limit) for ids in prompts], on_progress)

    def as_text(self, prompts: Prompts, max_new_tokens: int, on_progress: OnProgress) -> list[Answer]:
        return self.finish([self.start_text(ids, max_new_tokens) for ids in prompts], on_progress)

    def concluded(
        self, prompts: Prompts, answers: Sequence[Answer], max_new_tokens: int, on_progress: OnProgress
    ) -> list[Answer]:
        """Return free answers, of which those that were cut off in their reasoning have been made to answer then."""
        closing = self._renderer.reply_start_ids(self._format.marks.closing)
        resumed = {
            index: [*prompt, *answer.reply_ids, *closing]
            for index, (prompt, answer) in enumerate(zip(prompts, answers, strict=True))
            if answer.reasoning and not (answer.text or answer.has_stopped)
        }
        resumed = {index: ids for index, ids in resumed.items() if len(ids) < self.context_length}
        endings = self.as_text(list(resumed.values()), max_new_tokens, on_progress)
        concluded = list(answers)
        for index, answer in zip(resumed, endings, strict=True):
            concluded[index] = answer._replace(reasoning=answers[index].reasoning)
        return concluded

    def as_json(self, prompts: Prompts, max_new_tokens: int, on_progress: OnProgress) -> list[Answer]:
        return self.finish([self.start_json(ids, max_new_tokens) for ids in prompts], on_progress)

    def as_other_labels(self, prompts: Prompts, labels: Sequence[str], on_progress: OnProgress) -> list[str]:
        """Return each prompt's likeliest label other than the given one."""
        pending = [self.start(ids, self.facts.reply_limit) for ids in prompts]
        self.finish(pending, on_progress)
        firsts = [one.answering for one in pending if isinstance(one.answering, LabelRequest)]
        requests = [
            (request.runner_up() or request) if request.label == label else request
            for request, label in zip(firsts, labels, strict=True)
        ]
        self._engine.run(requests, on_progress)
        return [request.label for request in requests]

    def _reply_room(self, prompt_ids: list[int], max_new_tokens: int) -> int:
        return min(max_new_tokens, self.context_length - len(prompt_ids))

    @cached_property
    def _engine(self) -> Engine:
        return create_engine(self._model)

    @property
    def _format(self) -> ReplyFormat:
        return self._renderer.template.reply_format

    @cached_property
    def _marks_room(self) -> int:
        """The most tokens that a block of reasoning needs, with one token in it."""
        if not (self.facts.reasons or self._format.is_native):
            return 0
        return 1 + sum(len(self._renderer.reply_start_ids(mark)) for mark in self._format.marks)

    @cached_property
    def _trie(self) -> LabelTrie:
        return LabelTrie.of([(label, self._renderer.answer_ids(ids)) for label, ids in self.facts.label_tokens])

    @cached_property
    def _json_opening_ids(self) -> list[int]:
        return self._renderer.reply_start_ids(self._format.answer_opening + self.facts.code_fence)


class TextStream:
    """Never gives out part of a character or of a stop string. Stop strings end the answer, and not the reasoning."""

    def __init__(self, stop_strings: Sequence[str] = ()) -> None:
        self._stop_strings = [stop for stop in stop_strings if stop]
        self.sent = ReplyParts("", "")
        self.has_met_stop_string = False

    def add(self, parts: ReplyParts, is_last: bool) -> ReplyParts:
        """Take the whole reply so far, and return what is new in it and can now be shown."""
        reasoning, answer = parts if is_last else (part.rstrip("\N{REPLACEMENT CHARACTER}") for part in parts)
        if stops := [answer.index(stop) for stop in self._stop_strings if stop in answer]:
            self.has_met_stop_string = True
            answer = answer[: min(stops)]
        elif not is_last:
            answer = without_start_of(answer, *self._stop_strings)
        sent = self.sent
        self.sent = ReplyParts(reasoning, answer)
        return ReplyParts(reasoning[len(sent.reasoning) :], answer[len(sent.answer) :])

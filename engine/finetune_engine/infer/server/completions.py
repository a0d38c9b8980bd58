"""Turns a request's body into a prompt, as in training, and the generated tokens into OpenAI's reply."""

import json
import math
import time
import uuid
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from pydantic import JsonValue

from finetune_engine.contract.errors import InputError
from finetune_engine.data.formats.messages import as_messages, as_tools, link_tool_results
from finetune_engine.data.records import RowError, Tools
from finetune_engine.data.rendering.reasoning import ReplyParts
from finetune_engine.data.rendering.tool_calls import ToolCallFormat
from finetune_engine.infer.answers import Answerer, PendingAnswer, TextStream
from finetune_engine.infer.generation.requests import Request
from finetune_engine.infer.server.protocol import ApiError, ChatBody, CompletionBody, GenerationBody, NamedTool
from finetune_engine.tasks.base import Answer

Json = dict[str, object]

_MAX_CHARACTERS_PER_TOKEN = 64
"""No ordinary text has this many, so a longer prompt is refused without the time that tokenising it would take."""
_LOWEST_LOGPROB = -9999.0
"""OpenAI's API gives this for a probability of zero."""


class Pending(Protocol):
    """An answer that is being generated, or that is ready."""

    @property
    def request(self) -> Request: ...

    @property
    def has_stopped(self) -> bool: ...

    def parts(self) -> ReplyParts: ...

    def answer(self) -> Answer: ...


@dataclass
class PendingCompletion:
    """One request's generation, and the JSON in which it is reported."""

    pending: Pending
    stream: TextStream
    model_name: str
    is_chat: bool
    call_format: ToolCallFormat | None = None
    """It is set if the reply may call tools. The text is then held back, since a call is known only at its end."""
    forced_start: str = ""
    """The start of the reply that was put into the prompt, to make the model call a tool."""
    has_logprobs: bool = False
    probabilities: dict[str, float] = field(default_factory=dict)
    """An encoder's likeliest labels."""
    _id: str = field(default_factory=lambda: uuid.uuid4().hex)
    _created: int = field(default_factory=lambda: int(time.time()))

    @property
    def request(self) -> Request:
        return self.pending.request

    def whole(self) -> Json:
        """Return the response to a request that is not streamed."""
        reasoning, text = self.stream.sent
        if not self.is_chat:
            return self._envelope("text_completion", {"text": text}, self._finish_reason) | self._usage
        message = {"role": "assistant", "content": text} | self._calls
        message |= {"reasoning_content": reasoning} if reasoning else {}
        return self._envelope("chat.completion", {"message": message}, self._finish_reason) | self._usage

    def first_chunks(self) -> list[Json]:
        return [self._chunk({"role": "assistant", "content": ""})] if self.is_chat else []

    def text_chunks(self, new: ReplyParts) -> list[Json]:
        deltas = {"reasoning_content": new.reasoning, "content": "" if self.call_format else new.answer}
        return [self._chunk({key: text}) for key, text in deltas.items() if text]

    def last_chunks(self, include_usage: bool) -> list[Json]:
        chunks = [self._chunk({"content": self.stream.sent.answer} | self._calls)] if self.call_format else []
        chunks.append(self._chunk({}, self._finish_reason))
        if include_usage:
            chunks.append(self._chunk({}) | {"choices": []} | self._usage)
        return chunks

    @cached_property
    def _calls(self) -> Json:
        """The message's tool calls with the text before them, or nothing if it makes none."""
        if self.call_format is None or not self.stream.sent.answer:
            return {}
        assert isinstance(self.pending, PendingAnswer)
        written = self.pending.models.renderer.decode(self.request.reply_ids)
        text, calls = self.call_format.parse(self.forced_start + written)
        tool_calls = [
            {
                "index": index,
                "id": f"call_{uuid.uuid4().hex[:24]}",
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for index, call in enumerate(calls)
        ]
        return {"content": text or None, "tool_calls": tool_calls} if calls else {}

    @property
    def _finish_reason(self) -> str:
        if not (self.pending.has_stopped or self.stream.has_met_stop_string):
            return "length"
        return "tool_calls" if self._calls else "stop"

    @property
    def _confidence(self) -> Json:
        """The confidence in a label or a record, which `logprobs` gives as that of one token."""
        answer = self.pending.answer()
        if answer.confidence is None:
            return {}
        logprob = math.log(answer.confidence) if answer.confidence else _LOWEST_LOGPROB
        token = {"token": answer.text, "logprob": logprob, "bytes": list(answer.text.encode()), "top_logprobs": []}
        shown: Json = {"confidence": answer.confidence, "logprobs": {"content": [token]} if self.has_logprobs else None}
        return shown | ({"probabilities": self.probabilities} if self.probabilities else {})

    @property
    def _usage(self) -> Json:
        request = self.request
        counts = {"prompt_tokens": len(request.prompt_ids), "completion_tokens": len(request.reply_ids)}
        return {"usage": counts | {"total_tokens": sum(counts.values())}}

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        if self.is_chat:
            return self._envelope("chat.completion.chunk", {"delta": delta}, finish_reason)
        return self._envelope("text_completion", {"text": delta.get("content", "")}, finish_reason)

    def _envelope(self, kind: str, choice: Json, finish_reason: str | None) -> Json:
        choice = choice | {"logprobs": None} | (self._confidence if finish_reason else {})
        return {
            "id": f"{'chatcmpl' if self.is_chat else 'cmpl'}-{self._id}",
            "object": kind,
            "created": self._created,
            "model": self.model_name,
            "choices": [{"index": 0, **choice, "finish_reason": finish_reason}],
        }


class Completions:
    """Prepares the completions of one model. A request that cannot be served raises ApiError."""

    def __init__(self, answerer: Answerer, model_name: str) -> None:
        self._models = answerer.models
        self._answerer = answerer
        self._context_length = answerer.context_length
        self.model_name = model_name

    def prepare(self, body: ChatBody | CompletionBody) -> PendingCompletion:
        try:
            return self._chat(body) if isinstance(body, ChatBody) else self._continuation(body)
        except RowError as error:
            raise ApiError(400, f"The request {error}.") from None
        except InputError as error:
            raise ApiError(400, str(error)) from None

    def _continuation(self, body: CompletionBody) -> PendingCompletion:
        prompt = body.prompt if isinstance(body.prompt, str) else body.prompt[0]
        self._check_characters(len(prompt))
        pending = self._start(self._models.renderer.text_ids(prompt), body, body.json_schema, is_raw=True)
        return PendingCompletion(pending, TextStream(body.stop_strings), self.model_name, is_chat=False)

    def _chat(self, body: ChatBody) -> PendingCompletion:
        rendered = [body.messages, body.tools, body.chat_template_kwargs]  # A template may write any of these.
        self._check_characters(len(json.dumps(rendered, ensure_ascii=False)))
        messages = self._answerer.facts.as_in_training(as_messages(body.messages))
        link_tool_results(messages)
        tools = as_tools(body.tools)
        prompt_ids = self._models.prompt_ids(messages, None, tools, body.chat_template_kwargs)
        call_format = self._require_call_format() if tools and body.tool_choice != "none" else None

        schema = body.json_schema
        forced_start = ""
        if isinstance(body.tool_choice, NamedTool):
            schema = _parameters_of(body.tool_choice.function.name, tools)
            forced_start = self._require_call_format().start_of_call(body.tool_choice.function.name)
        elif call_format and body.tool_choice == "required":
            schema = None
            forced_start = call_format.start_of_call(None)
        elif schema:  # The reply is then that JSON, and never a call.
            call_format = None
        prompt_ids += self._models.renderer.reply_start_ids(forced_start)
        pending = self._start(prompt_ids, body, schema, is_raw=bool(forced_start), may_call=bool(call_format))
        if schema is None and not call_format:
            pending = self._answerer.as_prediction(pending, messages[-1]["content"])
        if body.logprobs and pending.temperature is None:
            message = "Only a classifier's label and an extractor's record have a log-probability. Leave it out."
            raise ApiError(400, f"logprobs: {message}", param="logprobs")
        # A stop string could only turn a label into something that is none.
        stream = TextStream(() if pending.is_label else body.stop_strings)
        return PendingCompletion(pending, stream, self.model_name, True, call_format, forced_start, bool(body.logprobs))

    def _start(
        self,
        prompt_ids: list[int],
        body: GenerationBody,
        schema: dict[str, JsonValue] | None,
        is_raw: bool,
        may_call: bool = False,
    ) -> PendingAnswer:
        """Prepare what the request asks for or, if it does not say, what the run's task calls for."""
        answerer = self._answerer
        if not prompt_ids:
            raise ApiError(400, "The prompt is empty.", param="prompt")
        is_free = is_raw or may_call
        too_long = self._too_long(f"{len(prompt_ids):,} tokens")
        if len(prompt_ids) > (self._context_length - 1 if is_free else answerer.max_prompt_length):
            raise too_long
        sampling = body.sampling
        if schema is None and not is_free:
            return answerer.start(prompt_ids, sampling.max_tokens or answerer.default_reply_tokens, sampling)
        limit = sampling.max_tokens or max(self._models.default_reply_tokens, answerer.default_reply_tokens)
        if schema is None:
            return answerer.start_text(prompt_ids, limit, sampling, is_raw)
        pending = answerer.start_json(prompt_ids, limit, sampling, schema, is_raw)
        if pending.request.max_new_tokens < 1:  # What opens the reply has taken the last of the room.
            raise too_long
        return pending

    def _check_characters(self, count: int) -> None:
        if count > _MAX_CHARACTERS_PER_TOKEN * self._context_length:
            raise self._too_long(f"{count:,} characters")

    def _too_long(self, size: str) -> ApiError:
        message = f"The prompt has {size}, and the model's context is {self._context_length:,} tokens. Shorten it."
        return ApiError(400, message, "context_length_exceeded")

    def _require_call_format(self) -> ToolCallFormat:
        if self._call_format is None:
            message = "This model does not write tool calls as JSON, so they cannot be read. Leave out `tools`."
            raise ApiError(400, message, param="tools")
        return self._call_format

    @cached_property
    def _call_format(self) -> ToolCallFormat | None:
        return None if self._models.continues_text else ToolCallFormat.of(self._models.renderer.template)


def _parameters_of(name: str, tools: Tools) -> dict[str, JsonValue]:
    """Return the JSON schema of a tool's arguments."""
    for function in (tool["function"] for tool in tools or []):
        if isinstance(function, dict) and function.get("name") == name:
            parameters = function.get("parameters")
            return {"type": "object"} | (parameters if isinstance(parameters, dict) else {})
    raise ApiError(400, f"tool_choice names '{name}', which is not among the tools.", param="tool_choice")

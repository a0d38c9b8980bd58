"""Turns a request's body into a prompt, as in training, and the generated tokens into OpenAI's reply."""

import json
import time
import uuid
from dataclasses import dataclass, field
from functools import cached_property

from pydantic import JsonValue

from finetune_engine.contract.errors import InputError
from finetune_engine.data.messages import as_messages, as_tools, link_tool_results
from finetune_engine.data.records import RowError, Tools
from finetune_engine.data.tool_calls import ToolCallFormat
from finetune_engine.infer.generation.json_grammar import JsonGrammars
from finetune_engine.infer.generation.requests import TextRequest
from finetune_engine.infer.generation.text_stream import TextStream
from finetune_engine.infer.run_models import RunModels
from finetune_engine.infer.server.protocol import ApiError, ChatBody, CompletionBody, GenerationBody, NamedTool
from finetune_engine.model.causal_lm import CausalLM
from finetune_engine.model.generate import max_context

Json = dict[str, object]

_MAX_CHARACTERS_PER_TOKEN = 64
"""No ordinary text has this many, so a longer prompt is refused without the time that tokenising it would take."""


@dataclass
class Completion:
    """One request's generation, and the JSON in which it is reported."""

    request: TextRequest
    stream: TextStream
    model_name: str
    is_chat: bool
    models: RunModels
    call_format: ToolCallFormat | None = None
    """It is set if the reply may call tools. The text is then held back, since a call is known only at its end."""
    forced_start: str = ""
    """The start of the reply that was put into the prompt, to make the model call a tool."""
    _id: str = field(default_factory=lambda: uuid.uuid4().hex)
    _created: int = field(default_factory=lambda: int(time.time()))

    def whole(self, text: str) -> Json:
        """Return the response to a request that is not streamed."""
        if not self.is_chat:
            return self._envelope("text_completion", {"text": text}, self._finish_reason) | self._usage
        message = {"role": "assistant", "content": text} | self._calls
        return self._envelope("chat.completion", {"message": message}, self._finish_reason) | self._usage

    def first_chunks(self) -> list[Json]:
        return [self._chunk({"role": "assistant", "content": ""})] if self.is_chat else []

    def text_chunks(self, text: str) -> list[Json]:
        return [] if self.call_format else [self._chunk({"content": text})]

    def last_chunks(self, text: str, include_usage: bool) -> list[Json]:
        chunks = [self._chunk({"content": text} | self._calls)] if self.call_format else []
        chunks.append(self._chunk({}, self._finish_reason))
        if include_usage:
            chunks.append(self._chunk({}) | {"choices": []} | self._usage)
        return chunks

    @cached_property
    def _calls(self) -> Json:
        """The message's tool calls with the text before them, or nothing if it makes none."""
        if self.call_format is None:
            return {}
        text, calls = self.call_format.parse(self.forced_start + self.models.renderer.decode(self.request.reply_ids))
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
        if not (self.request.has_stopped or self.stream.has_met_stop_string):
            return "length"
        return "tool_calls" if self._calls else "stop"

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
        return {
            "id": f"{'chatcmpl' if self.is_chat else 'cmpl'}-{self._id}",
            "object": kind,
            "created": self._created,
            "model": self.model_name,
            "choices": [{"index": 0, **choice, "logprobs": None, "finish_reason": finish_reason}],
        }


class Completions:
    """Prepares the completions of one model. A request that cannot be served raises ApiError."""

    def __init__(self, models: RunModels, model: CausalLM, model_name: str) -> None:
        self._models = models
        self._context_length = max_context(model)
        self._vocab_size = model.text_config.vocab_size
        self.model_name = model_name

    def prepare(self, body: ChatBody | CompletionBody) -> Completion:
        try:
            return self._chat(body) if isinstance(body, ChatBody) else self._continuation(body)
        except RowError as error:
            raise ApiError(400, f"The request {error}.") from None
        except InputError as error:
            raise ApiError(400, str(error)) from None

    def _continuation(self, body: CompletionBody) -> Completion:
        prompt = body.prompt if isinstance(body.prompt, str) else body.prompt[0]
        self._check_characters(len(prompt))
        prompt_ids = self._models.renderer.text_ids(prompt)
        request = self._request(prompt_ids, body, body.json_schema)
        stream = TextStream(self._models.renderer, self._models.stop_ids, prompt_ids, body.stop_strings)
        return Completion(request, stream, self.model_name, False, self._models)

    def _chat(self, body: ChatBody) -> Completion:
        models = self._models
        messages = as_messages(body.messages)
        link_tool_results(messages)
        self._check_characters(sum(len(message["content"]) for message in messages))
        tools = as_tools(body.tools)
        prompt_ids = models.prompt_ids(messages, None, tools)
        call_format = self._require_call_format() if tools and body.tool_choice != "none" else None

        schema = body.json_schema
        forced_start = models.renderer.template.reply_prefix if schema and not models.continues_text else ""
        if isinstance(body.tool_choice, NamedTool):
            schema = _parameters_of(body.tool_choice.function.name, tools)
            forced_start = self._require_call_format().start_of_call(body.tool_choice.function.name)
        elif call_format and body.tool_choice == "required":
            schema = None
            forced_start = call_format.start_of_call(None)
        elif schema:  # The reply is then that JSON, and never a call.
            call_format = None
        prompt_ids += models.renderer.reply_start_ids(forced_start)
        request = self._request(prompt_ids, body, schema)
        continued_ids = prompt_ids if models.continues_text else None
        stream = TextStream(models.renderer, models.stop_ids, continued_ids, body.stop_strings)
        return Completion(request, stream, self.model_name, True, models, call_format, forced_start)

    def _request(self, prompt_ids: list[int], body: GenerationBody, schema: dict[str, JsonValue] | None) -> TextRequest:
        if not prompt_ids:
            raise ApiError(400, "The prompt is empty.", param="prompt")
        if (room := self._context_length - len(prompt_ids)) < 1:
            raise self._too_long(f"{len(prompt_ids):,} tokens")
        max_new_tokens = min(body.sampling.max_tokens or self._models.default_reply_tokens, room)
        matcher = None if schema is None else self._grammars.matcher(schema)
        return TextRequest(prompt_ids, max_new_tokens, self._models.stop_ids, body.sampling, matcher)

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

    @cached_property
    def _grammars(self) -> JsonGrammars:
        return JsonGrammars(self._models.renderer.tokenizer, self._vocab_size, self._models.stop_ids)


def _parameters_of(name: str, tools: Tools) -> dict[str, JsonValue]:
    """Return the JSON schema of a tool's arguments."""
    for function in (tool["function"] for tool in tools or []):
        if isinstance(function, dict) and function.get("name") == name:
            parameters = function.get("parameters")
            return {"type": "object"} | (parameters if isinstance(parameters, dict) else {})
    raise ApiError(400, f"tool_choice names '{name}', which is not among the tools.", param="tool_choice")

"""Serves an encoder run. Its answer takes one pass, so it is ready as soon as the request has been prepared."""

import threading
from dataclasses import dataclass

from finetune_engine.data.formats.messages import as_messages
from finetune_engine.data.records import RowError
from finetune_engine.data.rendering.reasoning import ReplyParts
from finetune_engine.hardware.device import select_device, use_in_this_thread
from finetune_engine.infer.answers import TextStream
from finetune_engine.infer.encoder_run import EncoderRun
from finetune_engine.infer.generation.requests import TextRequest
from finetune_engine.infer.server.completions import PendingCompletion
from finetune_engine.infer.server.protocol import ApiError, ChatBody, CompletionBody
from finetune_engine.tasks.base import Answer


@dataclass
class _ReadyAnswer:
    ready: Answer
    request: TextRequest
    has_stopped: bool = True

    def parts(self) -> ReplyParts:
        return ReplyParts("", self.ready.text)

    def answer(self) -> Answer:
        return self.ready


class EncoderCompletions:
    def __init__(self, run: EncoderRun) -> None:
        self._run = run
        self._device = select_device()
        self._lock = threading.Lock()
        self.model_name = run.folder.path.name
        run.load()

    def prepare(self, body: ChatBody | CompletionBody) -> PendingCompletion:
        is_chat = isinstance(body, ChatBody)
        if body.json_schema or (isinstance(body, ChatBody) and body.tools):
            name = "response_format" if body.json_schema else "tools"
            raise ApiError(400, f"An encoder gives only its own task's answers. Leave out `{name}`.", param=name)
        try:
            if isinstance(body, ChatBody):
                messages = as_messages(body.messages)
            else:
                messages = [
                    {"role": "user", "content": body.prompt if isinstance(body.prompt, str) else body.prompt[0]}
                ]
            with self._lock:
                use_in_this_thread(self._device)
                answer, probabilities = self._run.answer_message(messages)
        except RowError as error:
            raise ApiError(400, f"The request {error}.") from None
        if body.logprobs and answer.confidence is None:
            raise ApiError(400, "logprobs: A number has no log-probability. Leave it out.", param="logprobs")
        request = TextRequest([], 0, ())
        request.is_finished = True
        return PendingCompletion(
            _ReadyAnswer(answer, request),
            TextStream(),
            self.model_name,
            is_chat,
            has_logprobs=bool(body.logprobs),
            probabilities=probabilities,
        )

"""An encoder run tries several tokenizers, so its rows are stored as UTF-8, which none of them depends on."""

from collections.abc import Collection, Sequence

import numpy as np

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.spec import Spec
from finetune_engine.data.records import BadRow, Conversation, Document, Message, WarningLog
from finetune_engine.data.rendering.reasoning import ReplyParts
from finetune_engine.data.rendering.render import Renderer, TokenSequence

_PROMPT_END, _REPLY_END = 256, 257


def input_text(messages: Sequence[Message]) -> str:
    """Return what an encoder reads of the messages before a reply."""
    return "\n\n".join(message["content"] for message in messages if message["role"] != "system")


class PlainRenderer(Renderer):
    """Its tokens are bytes, with one more to end the prompt and one to end the reply. It has no chat template."""

    unit = "bytes"
    keeps_every_length = True
    has_own_template = True
    can_switch_thinking_on = False
    length_limit = 2**30

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self.stop_ids = [_REPLY_END]
        self.embedding_rows = None

    def render(self, items: list[Conversation | Document], warnings: WarningLog) -> list[list[TokenSequence] | BadRow]:
        return [self._render_one(item, warnings) for item in items]

    def _render_one(self, item: Conversation | Document, warnings: WarningLog) -> list[TokenSequence] | BadRow:
        if isinstance(item, Document):
            raise needs_a_language_model("The data is plain text")
        *earlier, last = item.trained_replies()
        if item.messages[0]["role"] == "system":
            warnings.add("An encoder reads no system prompt.")
        try:
            prompt, reply = input_text(item.messages[:last]).encode(), item.messages[last]["content"].encode()
        except UnicodeEncodeError:
            return BadRow(item.number, "holds bytes that are not text")
        ids = np.array([*prompt, _PROMPT_END, *reply, _REPLY_END], np.uint32)
        return [TokenSequence(ids, np.arange(len(ids)) > len(prompt), len(earlier), self.stop_ids)]

    def decode(self, ids: list[int], skip_special: bool = False) -> str:
        return bytes(token if token < 256 else ord("\n") for token in ids if token != _REPLY_END).decode(
            errors="replace"
        )

    def last_message(self, prompt: list[int]) -> str:
        return self.decode(prompt[:-1])

    def reply_parts(
        self, ids: Sequence[int], stop_ids: Collection[int], prompt_ids: list[int] | None = None
    ) -> ReplyParts:
        return ReplyParts("", self.decode(list(ids)))

    def answer_ids(self, ids: list[int]) -> list[int]:
        return ids

    def reshape(self, conversation: Conversation) -> Conversation:
        return conversation

    def render_rejected(self, conversations: Sequence[Conversation]) -> list[TokenSequence | BadRow]:
        return [
            BadRow(one.number, "has a rejected reply, which an encoder does not learn from") for one in conversations
        ]

    def unused_template_kwargs(self) -> list[str]:
        return list(self._spec.template_kwargs)

    def fingerprint(self) -> str:
        return "UTF-8"


def needs_a_language_model(finding: str) -> InputError:
    return InputError(
        "An encoder cannot learn this job",
        f"{finding}, and an encoder writes no text: it gives labels, a number or spans.",
        "Leave the model, family and method unset, or name a language model. If the replies are labels, set task.",
    )

"""A conversation as turns: the text that the model is given, and the text that it must write."""

import re
from dataclasses import dataclass

from finetune_engine.data.records import Conversation, Message, Notes, RowError
from finetune_engine.data.template import Template, Tools

_THINK, _END_THINK = "<think>", "</think>"


@dataclass(frozen=True, slots=True)
class Turn:
    context: str
    """The whole generation prompt; or, where this turn `continues`, the last end token and what follows it."""
    reply: str
    end_token: str
    continues: bool


def split_turns(conversation: Conversation, template: Template, notes: Notes) -> list[Turn]:
    """One turn for each trained reply.

    A turn continues the one before only if its prompt starts with all the text so far. Where a template rewrites
    earlier turns that fails, and the reply starts an example of its own, with the very prompt that chat would use.
    """
    adapted = template.adapt(conversation, notes)
    turns: list[Turn] = []
    so_far, checked = "", 0
    for at in adapted.trained_replies():
        history = adapted.messages[:at]
        prompt = template.render(history, adapted.tools, generation_prompt=True)
        for message in history[checked:]:
            if message["role"] in ("system", "user") and not _has_words_of(message["content"], prompt):
                raise RowError(f"has a {message['role']} message that the model's chat template leaves out")
        reply = _reply(adapted, at, prompt, template, notes)
        end_token = template.final_marker(reply)
        assert end_token is not None
        if turns and prompt.startswith(so_far):
            turns.append(Turn(turns[-1].end_token + prompt[len(so_far) :], reply, end_token, continues=True))
        else:
            if turns:
                notes.add("The model's chat template rewrites earlier turns, so each reply is an example of its own.")
            turns.append(Turn(prompt, reply, end_token, continues=False))
        so_far, checked = prompt + reply, at
    return turns


def _reply(conversation: Conversation, at: int, prompt: str, template: Template, notes: Notes) -> str:
    message, number = conversation.messages[at], conversation.number
    content, reasoning = message["content"], message.get("reasoning_content", "")
    opened = prompt.rstrip().endswith(_THINK)
    reply = _as_templated(conversation.messages[:at], message, conversation.tools, prompt, template)

    if "tool_calls" in message:
        if not all(call["function"]["name"] in reply for call in message["tool_calls"]):
            raise RowError("has a tool call that the model's chat template leaves out")
        if not _has_words_of(content, reply):
            notes.count("The model's chat template leaves out the text beside a tool call", number)
    else:
        if opened and reasoning and not _has_words_of(reasoning, reply):
            content = f"{reasoning.strip()}\n{_END_THINK}\n\n{content}"
        doubled = _END_THINK in content and reply.count(_END_THINK) > content.count(_END_THINK)
        if doubled or not _has_words_of(content, reply):
            # The template strips reasoning, as it would from history. The model is to learn the reply as written.
            reply = ("" if "think>" in template.lead else template.lead) + content + template.ending

    if not _has_words_of(reasoning, reply):
        notes.count("The model's chat template has no place for reasoning, which is left out", number)
    if opened and reply.lstrip().startswith(_THINK):
        reply = reply.lstrip().removeprefix(_THINK).removeprefix(prompt[len(prompt.rstrip()) :])
    if opened and _END_THINK not in reply:
        notes.count("The model's prompt opens a <think> block that the reply never closes", number)
    return reply


def _as_templated(history: list[Message], message: Message, tools: Tools, prompt: str, template: Template) -> str:
    """What the template writes for this reply after the generation prompt, up to its end token."""
    written = _after(prompt, template.render([*history, message], tools, False), template)
    if written is None:  # The history is written differently once a reply follows, so ask without it.
        bare = [{"role": "user", "content": "?"}]
        written = _after(template.render(bare, None, True), template.render([*bare, message], None, False), template)
    if written is None:
        raise RowError("has a reply that cannot be told apart from its prompt in the model's chat template")
    return template.close(written, is_call="tool_calls" in message)


def _after(prompt: str, full: str, template: Template) -> str | None:
    for start in (prompt, prompt.removesuffix(template.opening)):
        if full.startswith(start):
            return full[len(start) :]
    return None


def _has_words_of(part: str, text: str) -> bool:
    """Whether `part` survived in `text`, allowing a template to trim it and to respace its reasoning tags."""
    return part in text or all(piece.strip() in text for piece in re.split(r"</?think>", part))

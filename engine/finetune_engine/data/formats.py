"""A dataset format turns a table's rows into conversations or documents."""

import contextlib
from dataclasses import dataclass, replace
from functools import cached_property

from finetune_engine.data import names
from finetune_engine.data.cells import as_flag, as_text, is_blank, parse_json
from finetune_engine.data.content_parts import Content, are_parts
from finetune_engine.data.messages import as_messages, as_tools, build_conversation, holds_messages, link_tool_results
from finetune_engine.data.records import Conversation, Document, Message, Row, RowError, WarningLog

Cells = dict[str, object]
"""A row's cells by their roles."""

REPLY_ROLES = ("response", "rejected", "is_good")
"""The roles that give or judge the reply, and so are no part of a prompt."""
BAD_REPLY = "is marked as a bad reply"


@dataclass(frozen=True)
class DatasetFormat:
    """A dataset format says how a table's rows are to be read."""

    name: str
    """The user sees this name, such as "alpaca". Conversion does not depend on it."""
    roles: dict[str, str]
    """This maps each role to its column. The roles are text, messages, prompt, context, history, system, tools,
    template_kwargs, and those in `REPLY_ROLES`."""
    json_roles: frozenset[str] = frozenset()
    """The user named these roles' columns, so a list or an object in them is written into the prompt as JSON."""

    @cached_property
    def _normalised(self) -> dict[str, str]:
        return {role: names.normalise(column) for role, column in self.roles.items()}

    def cells_by_role(self, row: Row) -> Cells:
        by_name = {names.normalise(column): value for column, value in row.cells.items()}
        return {role: by_name.get(column) for role, column in self._normalised.items()}

    def convert(self, row: Row, system_prompt: str | None, warnings: WarningLog) -> Conversation | Document:
        """Return the row as a conversation or a document, or raise RowError with the reason why it is neither."""
        cells = self.cells_by_role(row)
        for role in ("text", "messages", "response", "prompt"):
            if role in cells and is_blank(cells[role]) and (role != "prompt" or is_blank(cells.get("context"))):
                absent = self._normalised[role] not in map(names.normalise, row.cells)
                raise RowError(f"has {'no' if absent else 'an empty'} '{self.roles[role]}'")
        if "text" in cells:
            return Document(row.number, self._text(cells, "text"))
        self._require_good_text(row, cells)
        unknown_keys: set[str] = set()
        if "messages" in cells:
            messages = as_messages(cells["messages"], unknown_keys)
        else:
            messages = self._prompt_messages(cells, unknown_keys)
        if "response" in cells:
            messages = _with_response(messages, _unwrap_reply(cells["response"], row.number, warnings), unknown_keys)
        for key in sorted(unknown_keys):
            warnings.add_for_row(f"The key '{key[:40]}' of a message is not understood, and is not used", row.number)
        messages = self._with_system_cell(messages, cells)
        conversation = build_conversation(row.number, messages, as_tools(cells.get("tools")), system_prompt, warnings)
        if "template_kwargs" in cells or "rejected" in cells:
            return replace(conversation, template_kwargs=self._template_kwargs(cells), rejected=_rejected(cells))
        return conversation

    def prompt_of(self, row: Row) -> Conversation:
        """Return the conversation that a model is to answer, without any reply at its end, or raise RowError."""
        cells = self.cells_by_role(row)
        messages = self._prompt_messages(cells, set())
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        has_prompt = any(message["role"] == "user" and message["content"].strip() for message in messages)
        if not has_prompt or (is_blank(cells["prompt"]) and is_blank(cells.get("context"))):
            raise RowError(f"has an empty '{self.roles['prompt']}'")
        link_tool_results(messages)
        messages = self._with_system_cell(messages, cells)
        return Conversation(row.number, messages, as_tools(cells.get("tools")), self._template_kwargs(cells))

    def _require_good_text(self, row: Row, cells: Cells) -> None:
        """Raise RowError if the row needs media to be understood, or if its reply is marked as a bad one."""
        for column, value in row.cells.items():
            if names.is_among(column, names.MEDIA) and not is_blank(value) and column not in self.roles.values():
                raise RowError(f"has media in '{column}', and only text can be trained on")
        if not is_blank(flag := cells.get("is_good")) and not as_flag(flag):
            judged = BAD_REPLY if as_flag(flag) is False else "is marked neither good nor bad"
            raise RowError(f"{judged} by '{self.roles['is_good']}'")

    def _text(self, cells: Cells, role: str) -> str:
        value = cells[role]
        if not isinstance(value, dict | list) or role in self.json_roles:
            return as_text(value)
        if not are_parts(value):
            raise RowError(f"has a list or an object in '{self.roles[role]}', and not text")
        return Content.of(value).text

    def _prompt_messages(self, cells: Cells, unknown_keys: set[str]) -> list[Message]:
        """Return the messages before the response."""
        if holds_messages(cells.get("prompt")):
            return as_messages(cells["prompt"], unknown_keys)
        if holds_messages(cells.get("context")):
            cells = cells | {"history": cells["context"], "context": None}
        parts = [self._text(cells, role) for role in ("prompt", "context") if not is_blank(cells.get(role))]
        history = [] if is_blank(cells.get("history")) else as_messages(cells["history"], unknown_keys)
        return [*history, *([{"role": "user", "content": "\n\n".join(parts)}] if parts else [])]

    def _with_system_cell(self, messages: list[Message], cells: Cells) -> list[Message]:
        if is_blank(cells.get("system")) or (messages and messages[0]["role"] == "system"):
            return messages
        return [{"role": "system", "content": self._text(cells, "system")}, *messages]

    def _template_kwargs(self, cells: Cells) -> dict[str, object] | None:
        if is_blank(value := parse_json(cells.get("template_kwargs"))):
            return None
        if not isinstance(value, dict):
            raise RowError(f"has no JSON object in '{self.roles['template_kwargs']}'")
        return value


def _rejected(cells: Cells) -> list[Message] | None:
    """Return a pair's rejected reply. One that cannot be read does not spoil the chosen one."""
    with contextlib.suppress(RowError):
        reply = {} if is_blank(cells.get("rejected")) else _with_response([], cells["rejected"], set())[-1]
        if reply.get("role") == "assistant" and (reply["content"].strip() or reply.get("tool_calls")):
            return [reply]
    return None


def _unwrap_reply(cell: object, row: int, warnings: WarningLog) -> object:
    """Return a SQuAD cell's first answer. Any other cell is unchanged, with a warning if it will become JSON."""
    if isinstance(cell, dict) and cell.keys() == {"text", "answer_start"} and isinstance(cell["text"], list):  # SQuAD.
        return next(iter(cell["text"]), "")
    if isinstance(cell, dict | list) and not holds_messages([cell] if isinstance(cell, dict) else cell):
        warnings.add_for_row("A reply that is a list or an object is trained as JSON", row)
    return cell


def _with_response(prompt: list[Message], cell: object, unknown_keys: set[str]) -> list[Message]:
    """Append the response to the prompt. Only the response is trained: earlier replies are part of the prompt."""
    value = [cell] if isinstance(cell, dict) else cell
    if holds_messages(value):
        reply = as_messages(value, unknown_keys)
    else:
        reply = [{"role": "assistant", "content": as_text(cell)}]
    if reply[0]["role"] != "assistant":  # Preference sets often repeat the whole conversation in `chosen`.
        prompt = reply[:-1]
        reply = reply[-1:]
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in prompt] + reply

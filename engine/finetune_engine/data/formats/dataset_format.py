"""A dataset format turns a table's rows into conversations or documents."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from finetune_engine.data import annotations, names
from finetune_engine.data.cells import as_flag, as_text, is_blank, parse_json
from finetune_engine.data.formats.content_parts import Content, are_parts
from finetune_engine.data.formats.fields import cell_at, fill, places_in
from finetune_engine.data.formats.messages import (
    as_messages,
    as_tools,
    build_conversation,
    holds_messages,
    link_tool_results,
)
from finetune_engine.data.records import Conversation, Document, Message, Row, RowError, WarningLog

Cells = dict[str, object]
"""A row's cells by their roles."""

REPLY_ROLES = ("response", "rejected", "winner", "is_good")
"""The roles that give or judge the reply, and so are no part of a prompt."""
BAD_REPLY = "is marked as a bad reply"
_MEDIA_PLACEHOLDER = re.compile(r"<(image|video|audio)>")


@dataclass(frozen=True)
class DatasetFormat:
    """A dataset format says how a table's rows are to be read."""

    name: str
    """The user sees this name, such as "alpaca". Conversion does not depend on it."""
    roles: dict[str, str]
    """Maps each role to its column, or to a nested field. The roles are text, segments, messages, prompt, context,
    history, system, tools, template_kwargs, and those in `REPLY_ROLES`. A prompt or a response that has several
    columns lists them, and such a prompt also has the text of its `prompt_template` here. A prompt that is a list of
    words is also under tokens."""
    json_roles: frozenset[str] = frozenset()
    """The user named these roles' columns, so a list or an object in them is written into the prompt as JSON."""
    reply_fields: dict[str, str] = field(default_factory=dict)
    """A response of several columns is a JSON object. This maps each of its keys to its column."""
    has_annotations: bool = False
    """Whether the response is spans or a set of labels, which may be empty. `data/annotations.py` reads those."""

    @cached_property
    def input_columns(self) -> list[str]:
        """The columns that the prompt or the plain text is made of, apart from any context."""
        if "prompt_template" in self.roles:
            return places_in(self.roles["prompt_template"])
        return [self.roles[role] for role in ("prompt", "text") if role in self.roles]

    @cached_property
    def columns(self) -> list[str]:
        """Every column and nested field that is read."""
        return [*self.input_columns, *self.reply_fields.values(), *self._single_columns.values()]

    @cached_property
    def _single_columns(self) -> dict[str, str]:
        composed = {"prompt_template", "prompt"} if "prompt_template" in self.roles else set()
        composed |= {"response"} if self.reply_fields else set()
        return {role: column for role, column in self.roles.items() if role not in composed}

    def with_roles(self, roles: Mapping[str, str]) -> Self:
        """Return the format with these roles added, where it does not have them yet."""
        return replace(self, roles=self.roles | {role: roles[role] for role in roles if role not in self.roles})

    def cells_by_role(self, row: Row) -> Cells:
        """Return the row's cells, with several columns made into one, and the better of two replies as the response."""
        cells = {role: cell_at(row.cells, column) for role, column in self._single_columns.items()}
        if "prompt_template" in self.roles:
            places = {place: cell_at(row.cells, place) for place in self.input_columns}
            texts = {place: as_text(value) for place, value in places.items() if not is_blank(value)}
            cells["prompt"] = fill(self.roles["prompt_template"], lambda place: texts.get(place, "")) if texts else None
        if self.reply_fields and "response" in self.roles:
            reply = {key: cell_at(row.cells, column) for key, column in self.reply_fields.items()}
            filled = {key: value for key, value in reply.items() if not is_blank(value)}
            cells["response"] = as_text(dict.fromkeys(reply) | filled) if filled else None
            if filled and self.has_annotations:
                cells["response"] = annotations.marked_columns(reply)
        else:
            cells |= self._annotated(cells)
        if "winner" in cells and "rejected" in cells:
            better = names.picked_by(cells["winner"], (self.roles["response"], self.roles["rejected"]))
            if better is None:
                raise RowError(f"names neither reply as the better one in '{self.roles['winner']}'")
            if better == 1:
                cells["response"], cells["rejected"] = cells["rejected"], cells["response"]
        return cells

    def _annotated(self, cells: Cells) -> Cells:
        """Return a list of tokens as a text, and its tags or a text's offsets as a reply."""
        tokens = annotations.as_list(cells.get("tokens"))
        changed: Cells = {"prompt": " ".join(map(str, tokens))} if tokens else {}
        items = annotations.as_list(cells.get("response")) if self.has_annotations else None
        if items is None:
            return changed
        if tokens:
            items = [*annotations.mentions_of(*annotations.spans_of_tokens(tokens, items))]
        elif not (annotations.are_words(items) or all(map(annotations.is_mention, items))):
            text = as_text(cells["prompt"])
            items = [*annotations.mentions_of(text, annotations.spans_of_offsets(text, items))]
        elif isinstance(cells["response"], str):
            return changed
        return changed | {"response": annotations.as_reply(items)}

    def convert(self, row: Row, system_prompt: str | None, warnings: WarningLog) -> Conversation | Document:
        """Return the row as a conversation or a document, or raise RowError with the reason why it is neither."""
        cells = self.cells_by_role(row)
        for role in ("text", "messages", "response", "prompt"):
            if role in cells and is_blank(cells[role]) and (role != "prompt" or is_blank(cells.get("context"))):
                present = map(names.normalise, row.cells)
                absent = role in self._single_columns and names.normalise(self.roles[role]) not in present
                raise RowError(f"has {'no' if absent else 'an empty'} '{self.roles[role]}'")
        if "segments" in cells:
            return _segmented(row.number, cells["segments"])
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
        return replace(conversation, template_kwargs=self._template_kwargs(cells), rejected=_rejected(cells))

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
            if not names.is_among(column, names.MEDIA) or is_blank(value) or column in self.columns:
                continue
            # Text in such a column is a file's name or a remark, and the row can do without it unless it points there.
            is_pointed_to = any(_MEDIA_PLACEHOLDER.search(str(cell)) for cell in cells.values())
            if is_pointed_to or not isinstance(value, str | int | float):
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


def holds_segments(value: object) -> bool:
    """Return whether a cell is in Axolotl's template-free format: pieces of text that are each trained or not."""
    match value:
        case [{"label": bool(), "text": str()}, *others]:
            return all(holds_segments([other]) for other in others)
    return False


def _segmented(number: int, cell: Any) -> Document:
    if not holds_segments(cell):
        raise RowError("does not have the structure of the segments format")
    segments = tuple((segment["text"], segment["label"]) for segment in cell if segment["text"])
    if not any(is_trained for _, is_trained in segments):
        raise RowError("has no segment to train on")
    return Document(number, "".join(text for text, _ in segments), segments=segments)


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

"""Recognising what a table's columns mean, and turning its rows into conversations or documents."""

import shlex
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from finetune_engine.contract.errors import ColumnChoiceError, InputError
from finetune_engine.contract.spec import Columns
from finetune_engine.data import names
from finetune_engine.data.messages import as_messages, as_text, as_tools, conversation, holds_messages, is_blank, parse
from finetune_engine.data.records import Conversation, Document, Message, Notes, Row, RowError


@dataclass(frozen=True)
class DatasetFormat:
    name: str
    roles: dict[str, str]
    """The column that plays each part: text, messages, prompt, context, response, system, tools, history."""

    @cached_property
    def _normalised(self) -> dict[str, str]:
        return {role: names.normalise(column) for role, column in self.roles.items()}

    def convert(self, row: Row, system_prompt: str | None, notes: Notes) -> Conversation | Document:
        by_name = {names.normalise(column): value for column, value in row.cells.items()}
        cells = {role: by_name.get(column) for role, column in self._normalised.items()}
        for role in ("text", "messages", "response", "prompt"):
            if role in cells and is_blank(cells[role]) and (role != "prompt" or is_blank(cells.get("context"))):
                absent = self._normalised[role] not in by_name
                raise RowError(f"has {'no' if absent else 'an empty'} '{self.roles[role]}'")
        if "text" in cells:
            return Document(row.number, as_text(cells["text"]))
        messages = as_messages(cells["messages"]) if "messages" in cells else _prompt(cells)
        if "response" in cells:
            messages = _with_response(messages, _reply_in(cells["response"], row.number, notes))
        if not is_blank(cells.get("system")) and not (messages and messages[0]["role"] == "system"):
            messages = [{"role": "system", "content": as_text(cells["system"])}, *messages]
        return conversation(row.number, messages, as_tools(cells.get("tools")), system_prompt, notes)


def _prompt(cells: dict[str, Any]) -> list[Message]:
    if holds_messages(cells.get("prompt")):
        return as_messages(cells["prompt"])
    if holds_messages(cells.get("context")):
        cells = cells | {"history": cells["context"], "context": None}
    parts = [as_text(cells[role]) for role in ("prompt", "context") if not is_blank(cells.get(role))]
    history = [] if is_blank(cells.get("history")) else as_messages(cells["history"])
    return [*history, *([{"role": "user", "content": "\n\n".join(parts)}] if parts else [])]


def _reply_in(cell: Any, row: int, notes: Notes) -> Any:
    if isinstance(cell, dict) and cell.keys() == {"text", "answer_start"} and isinstance(cell["text"], list):  # SQuAD.
        return next(iter(cell["text"]), "")
    if isinstance(cell, dict | list) and not holds_messages([cell] if isinstance(cell, dict) else cell):
        notes.count("A reply that is a list or an object is trained as JSON", row)
    return cell


def _with_response(prompt: list[Message], cell: Any) -> list[Message]:
    """Only the response is trained: earlier replies are part of the prompt."""
    value = [cell] if isinstance(cell, dict) else cell
    reply = as_messages(value) if holds_messages(value) else [{"role": "assistant", "content": as_text(cell)}]
    if reply[0]["role"] != "assistant":  # Preference sets often repeat the whole conversation in `chosen`.
        prompt, reply = reply[:-1], reply[-1:]
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in prompt] + reply


class _Candidates:
    """A table's columns, with a sample of their values."""

    def __init__(self, sample: list[Row]) -> None:
        by_name: dict[str, str] = {}
        self.first_values: dict[str, Any] = {}
        for row in sample:
            for column, value in row.cells.items():
                column = by_name.setdefault(names.normalise(column), column)
                if is_blank(self.first_values.get(column)):
                    self.first_values[column] = value
        self.all = list(by_name.values())

    def named(self, known: frozenset[str]) -> list[str]:
        return [column for column in self.all if names.is_among(column, known)]

    def mentioning(self, known: frozenset[str]) -> list[str]:
        return [column for column in self.all if names.mentions(column, known)]

    def find(self, wanted: str) -> str:
        for column in self.all:
            if names.normalise(column) == names.normalise(wanted):
                return column
        if wanted.isdecimal() and 1 <= int(wanted) <= len(self.all):
            return self.all[int(wanted) - 1]
        raise InputError(
            "No such column", f"There is no column '{wanted}'; there are {_listed(self.all)}.", "Name one of those."
        )


def recognise(sample: list[Row], asked: Columns, headerless: bool, notes: Notes) -> tuple[DatasetFormat, list[str]]:
    """The one plausible reading of a table, and all its columns. Where there are several readings, this raises."""
    columns = _Candidates(sample)
    if asked.text and (asked.prompt or asked.response):
        raise InputError(
            "Too many columns were named",
            "A text column means plain text; a prompt and a response column mean pairs.",
            "Give either --text-column, or --prompt-column and --response-column.",
        )
    text = asked.text
    if not (text or asked.prompt or asked.response) and asked.text_if_present in columns.all:
        text = asked.text_if_present
    dataset_format = DatasetFormat("text", {"text": columns.find(text)}) if text else None
    if not (asked.prompt or asked.response):
        dataset_format = (
            dataset_format or _preferences(columns, notes) or _conversations(columns) or _plain_text(columns)
        )
        if dataset_format is None and headerless and len(columns.all) == 2:
            notes.add("The first column was taken as the prompt and the second as the reply.")
            dataset_format = DatasetFormat("prompt_completion", {"prompt": columns.all[0], "response": columns.all[1]})
    dataset_format = dataset_format or _pairs(columns, asked)
    if dataset_format.name == "text":
        return dataset_format, columns.all
    extras = {"system": columns.named(names.SYSTEM), "tools": columns.named(names.TOOLS)}
    if "prompt" in dataset_format.roles:
        extras["history"] = [
            c for c in columns.named(names.HISTORY | names.CONVERSATION) if _is_list(columns.first_values[c])
        ]
    found = {
        role: found[0] for role, found in extras.items() if found and found[0] not in dataset_format.roles.values()
    }
    dataset_format = DatasetFormat(dataset_format.name, dataset_format.roles | found)
    unused = [
        c for c in columns.all if c not in dataset_format.roles.values() and not is_blank(columns.first_values[c])
    ]
    if unused := [column for column in unused if not names.is_among(column, names.METADATA | names.PREFERENCE)]:
        hint = (
            ""
            if "context" in dataset_format.roles or "prompt" not in dataset_format.roles
            else " columns.context adds one to the prompt."
        )
        notes.add(f"The model does not see {_listed(unused)}.{hint}")
    return dataset_format, columns.all


def _is_list(value: Any) -> bool:
    return isinstance(parse(value), list)


def _conversation_columns(columns: _Candidates) -> list[str]:
    holding = [column for column in columns.all if holds_messages(columns.first_values[column])]
    named = [column for column in columns.named(names.CONVERSATION) if _is_list(columns.first_values[column])]
    return named or [column for column in holding if not names.is_among(column, names.PREFERENCE | names.RESPONSE)]


def _preferences(columns: _Candidates, notes: Notes) -> DatasetFormat | None:
    if len(columns.named(names.PREFERENCE)) < 2:
        return None
    chosen = columns.find("chosen")
    roles = {"response": chosen}
    if prompts := columns.named(names.PROMPT) or columns.named(names.CONTEXT):
        roles |= {"prompt": prompts[0]} | _context(columns, prompts[0], chosen)
    elif conversations := _conversation_columns(columns):
        roles["messages"] = conversations[0]
    elif not holds_messages(columns.first_values[chosen]):
        return None
    notes.add("These are preference pairs: the chosen reply is trained, and the rejected one is not used.")
    return DatasetFormat("preference", roles)


def _conversations(columns: _Candidates) -> DatasetFormat | None:
    found, responses = _conversation_columns(columns), columns.named(names.RESPONSE)
    if len(found) != 1:
        return None
    first = parse(columns.first_values[found[0]])
    # Beside a response column, a conversation is only what came before, unless it is named as the whole and is.
    if responses and not (names.is_among(found[0], names.CONVERSATION) and _ends_in_a_reply(first)):
        if columns.named(names.PROMPT) or len(responses) > 1:
            return None
        return DatasetFormat("messages", {"messages": found[0], "response": responses[0]})
    is_sharegpt = bool(first) and isinstance(first[0], dict) and first[0].get("from") is not None
    return DatasetFormat("sharegpt" if is_sharegpt else "messages", {"messages": found[0]})


def _ends_in_a_reply(value: Any) -> bool:
    try:
        return [message["role"] for message in as_messages(value)][-1:] == ["assistant"]
    except RowError:
        return False


def _plain_text(columns: _Candidates) -> DatasetFormat | None:
    telling = [c for c in columns.all if not names.is_among(c, names.METADATA) and not c.startswith(("Unnamed", "__"))]
    if len(telling) != 1 or names.is_among(telling[0], names.PROMPT | names.RESPONSE | names.CONTEXT):
        return None
    if len(columns.all) == 1 or names.is_among(telling[0], names.TEXT):
        return DatasetFormat("text", {"text": telling[0]})
    return None


def _pairs(columns: _Candidates, asked: Columns) -> DatasetFormat:
    def first_tier(*tiers: list[str], without: list[str]) -> list[str]:
        return next((found for tier in tiers if (found := [c for c in tier if c not in without])), [])

    prompts = [columns.find(asked.prompt)] if asked.prompt else []
    responses = [columns.find(asked.response)] if asked.response else []
    loose = columns.mentioning(names.RESPONSE)
    responses = responses or first_tier(
        columns.named(names.RESPONSE), loose, columns.named(names.LABEL), without=prompts
    )
    texts = columns.named(names.TEXT)
    prompts = prompts or first_tier(
        columns.named(names.PROMPT),
        columns.named(names.CONTEXT),
        [column for column in texts if not names.is_among(column, names.METADATA)] or texts,
        [
            column
            for column in columns.mentioning(names.PROMPT | names.CONTEXT)
            if column not in columns.named(names.SYSTEM)
        ],
        without=responses,
    )
    if len(columns.all) == 2 and (named := asked.prompt or asked.response):
        other = [column for column in columns.all if column != columns.find(named)]
        prompts, responses = prompts or other, responses or other
    # A name that merely mentions an answer ("wrong answer", "answer id") is trusted only when it is all there is.
    guessed = not asked.response and responses == loose and not columns.named(names.RESPONSE) and len(columns.all) > 2
    if len(prompts) != 1 or len(responses) != 1 or guessed:
        raise _ask(columns.all, prompts, responses)
    prompt, response = prompts[0], responses[0]
    if prompt == response:
        raise InputError("One column in two roles", f"'{prompt}' is both prompt and response.", "Name two columns.")
    context = {"context": columns.find(asked.context)} if asked.context else {}
    if asked.context is None:
        context = _context(columns, prompt, response)
    roles = {"prompt": prompt, **context, "response": response}
    return DatasetFormat(_pair_format(roles), roles)


def _context(columns: _Candidates, prompt: str, response: str) -> dict[str, str]:
    found = [column for column in columns.named(names.CONTEXT) if column not in (prompt, response)]
    return {"context": found[0]} if found else {}


def _pair_format(roles: dict[str, str]) -> str:
    prompt, response = names.normalise(roles["prompt"]), names.normalise(roles["response"])
    if prompt == "instruction":
        return "dolly" if names.normalise(roles.get("context", "")) == "context" else "alpaca"
    if response in names.LABEL:
        return "text_label"
    return "question_answer" if prompt.startswith("question") else "prompt_completion"


def _ask(columns: list[str], prompts: list[str], responses: list[str]) -> ColumnChoiceError:
    prompts = prompts or [column for column in columns if column not in responses] or columns
    responses = responses or [column for column in columns if [column] != prompts] or columns
    if len(columns) == 1:
        cause = f"There is only the column {_listed(columns)}, and pairs need two."
        next_step = f"Add the other column, or train on plain text with --text-column {shlex.quote(columns[0])}."
        return ColumnChoiceError("A column is missing", cause, next_step, columns, [], [])
    response = next((column for column in responses if column != prompts[0]), responses[0])
    return ColumnChoiceError(
        "Which columns should be trained on?",
        f"The prompt could be {_listed(prompts, 'or')}, and the reply {_listed(responses, 'or')}.",
        f"Name them, as in --prompt-column {shlex.quote(prompts[0])} --response-column {shlex.quote(response)}. "
        "For plain text, use --text-column.",
        columns,
        prompts,
        responses,
    )


def _listed(columns: list[str], joint: str = "and") -> str:
    quoted = [f"'{column[:60]}'" for column in columns[:20]] or ["none"]
    return quoted[0] if len(quoted) == 1 else f"{', '.join(quoted[:-1])} {joint} {quoted[-1]}"

"""This module recognises what a table's columns mean, and turns its rows into conversations or documents."""

import shlex
from dataclasses import dataclass
from functools import cached_property

from finetune_engine.contract.errors import ColumnChoiceError, InputError
from finetune_engine.contract.spec import Columns
from finetune_engine.data import names
from finetune_engine.data.messages import (
    as_messages,
    as_text,
    as_tools,
    build_conversation,
    holds_messages,
    is_blank,
    link_tool_results,
    parse_json,
)
from finetune_engine.data.records import Conversation, Document, Message, Row, RowError, WarningLog


@dataclass(frozen=True)
class DatasetFormat:
    """A dataset format says how a table's rows are to be read."""

    name: str
    """The user sees this name, such as "alpaca". Conversion depends only on `roles`."""
    roles: dict[str, str]
    """This maps each role (text, messages, prompt, context, response, system, tools, history) to its column."""

    @cached_property
    def _normalised(self) -> dict[str, str]:
        return {role: names.normalise(column) for role, column in self.roles.items()}

    def _cells_by_role(self, row: Row) -> dict[str, object]:
        by_name = {names.normalise(column): value for column, value in row.cells.items()}
        return {role: by_name.get(column) for role, column in self._normalised.items()}

    def convert(self, row: Row, system_prompt: str | None, warnings: WarningLog) -> Conversation | Document:
        """Return the row as a conversation or a document, or raise RowError with the reason why it is neither."""
        cells = self._cells_by_role(row)
        for role in ("text", "messages", "response", "prompt"):
            if role in cells and is_blank(cells[role]) and (role != "prompt" or is_blank(cells.get("context"))):
                absent = self._normalised[role] not in map(names.normalise, row.cells)
                raise RowError(f"has {'no' if absent else 'an empty'} '{self.roles[role]}'")
        if "text" in cells:
            return Document(row.number, as_text(cells["text"]))
        messages = as_messages(cells["messages"]) if "messages" in cells else _prompt_messages(cells)
        if "response" in cells:
            messages = _with_response(messages, _unwrap_reply(cells["response"], row.number, warnings))
        messages = _with_system_cell(messages, cells)
        return build_conversation(row.number, messages, as_tools(cells.get("tools")), system_prompt, warnings)

    def prompt_of(self, row: Row) -> Conversation:
        """Return the conversation that a model is to answer, without any reply at its end, or raise RowError."""
        cells = self._cells_by_role(row)
        messages = _prompt_messages(cells)
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        has_prompt = any(message["role"] == "user" and message["content"].strip() for message in messages)
        if not has_prompt or (is_blank(cells["prompt"]) and is_blank(cells.get("context"))):
            raise RowError(f"has an empty '{self.roles['prompt']}'")
        link_tool_results(messages)
        return Conversation(row.number, _with_system_cell(messages, cells), as_tools(cells.get("tools")))


def _with_system_cell(messages: list[Message], cells: dict[str, object]) -> list[Message]:
    if is_blank(cells.get("system")) or (messages and messages[0]["role"] == "system"):
        return messages
    return [{"role": "system", "content": as_text(cells["system"])}, *messages]


def _prompt_messages(cells: dict[str, object]) -> list[Message]:
    """Return the messages before the response, given a row's cells by role."""
    if holds_messages(cells.get("prompt")):
        return as_messages(cells["prompt"])
    if holds_messages(cells.get("context")):
        cells = cells | {"history": cells["context"], "context": None}
    parts = [as_text(cells[role]) for role in ("prompt", "context") if not is_blank(cells.get(role))]
    history = [] if is_blank(cells.get("history")) else as_messages(cells["history"])
    return [*history, *([{"role": "user", "content": "\n\n".join(parts)}] if parts else [])]


def _unwrap_reply(cell: object, row: int, warnings: WarningLog) -> object:
    """Return a SQuAD cell's first answer. Any other cell is unchanged, with a warning if it will become JSON."""
    if isinstance(cell, dict) and cell.keys() == {"text", "answer_start"} and isinstance(cell["text"], list):  # SQuAD.
        return next(iter(cell["text"]), "")
    if isinstance(cell, dict | list) and not holds_messages([cell] if isinstance(cell, dict) else cell):
        warnings.add_for_row("A reply that is a list or an object is trained as JSON", row)
    return cell


def _with_response(prompt: list[Message], cell: object) -> list[Message]:
    """Append the response to the prompt. Only the response is trained: earlier replies are part of the prompt."""
    value = [cell] if isinstance(cell, dict) else cell
    reply = as_messages(value) if holds_messages(value) else [{"role": "assistant", "content": as_text(cell)}]
    if reply[0]["role"] != "assistant":  # Preference sets often repeat the whole conversation in `chosen`.
        prompt = reply[:-1]
        reply = reply[-1:]
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in prompt] + reply


class TableColumns:
    """A table's columns are known by their names, and by the first value of each that is not blank."""

    def __init__(self, sample: list[Row]) -> None:
        by_name: dict[str, str] = {}
        self.first_values: dict[str, object] = {}
        for row in sample:
            for column, value in row.cells.items():
                column = by_name.setdefault(names.normalise(column), column)
                if is_blank(self.first_values.get(column)):
                    self.first_values[column] = value
        self.all = list(by_name.values())

    def named(self, known: frozenset[str]) -> list[str]:
        """Return the columns that have one of these names."""
        return [column for column in self.all if names.is_among(column, known)]

    def mentioning(self, known: frozenset[str]) -> list[str]:
        """Return the columns whose name has one of these as a word."""
        return [column for column in self.all if names.mentions(column, known)]

    def find(self, wanted: str) -> str:
        """Return the column that the user means by this name, or by this position counted from 1."""
        for column in self.all:
            if names.normalise(column) == names.normalise(wanted):
                return column
        if wanted.isdecimal() and 1 <= int(wanted) <= len(self.all):
            return self.all[int(wanted) - 1]
        raise InputError(
            "No such column", f"There is no column '{wanted}'; there are {join_names(self.all)}.", "Name one of those."
        )


def recognise(
    sample: list[Row], requested: Columns, headerless: bool, warnings: WarningLog
) -> tuple[DatasetFormat, list[str]]:
    """Return a table's format and its column names. Raise an error if more than one format is plausible."""
    columns = TableColumns(sample)
    if requested.text and (requested.prompt or requested.response):
        raise InputError(
            "Too many columns were named",
            "A text column means plain text; a prompt and a response column mean pairs.",
            "Give either --text-column, or --prompt-column and --response-column.",
        )
    is_pair_requested = bool(requested.prompt or requested.response)
    text_column = requested.text
    if not (text_column or is_pair_requested) and requested.text_if_present in columns.all:
        text_column = requested.text_if_present

    if text_column:
        detected = DatasetFormat("text", {"text": columns.find(text_column)})
    elif is_pair_requested:
        detected = _detect_pairs(columns, requested)
    else:
        detected = (
            _detect_preferences(columns, warnings)
            or _detect_conversations(columns)
            or _detect_plain_text(columns)
            or _detect_headerless_pairs(columns, headerless, warnings)
            or _detect_pairs(columns, requested)
        )
    if detected.name != "text":
        detected = _with_optional_roles(detected, columns)
        _warn_of_unused_columns(detected, columns, warnings)
    return detected, columns.all


def _with_optional_roles(detected: DatasetFormat, columns: TableColumns) -> DatasetFormat:
    """Return the format with the table's system, tools and history columns added."""
    candidates = {"system": columns.named(names.SYSTEM), "tools": columns.named(names.TOOLS)}
    if "prompt" in detected.roles:
        histories = columns.named(names.HISTORY | names.CONVERSATION)
        candidates["history"] = [column for column in histories if _is_list(columns.first_values[column])]
    roles = dict(detected.roles)
    for role, found in candidates.items():
        if found and found[0] not in detected.roles.values():
            roles[role] = found[0]
    return DatasetFormat(detected.name, roles)


def _warn_of_unused_columns(detected: DatasetFormat, columns: TableColumns, warnings: WarningLog) -> None:
    unused = [
        column
        for column in columns.all
        if column not in detected.roles.values()
        and not is_blank(columns.first_values[column])
        and not names.is_among(column, names.METADATA | names.PREFERENCE)
    ]
    if unused:
        can_add_context = "prompt" in detected.roles and "context" not in detected.roles
        hint = " columns.context adds one to the prompt." if can_add_context else ""
        warnings.add(f"The model does not see {join_names(unused)}.{hint}")


def _detect_headerless_pairs(columns: TableColumns, headerless: bool, warnings: WarningLog) -> DatasetFormat | None:
    """Take the two columns of a table without a header as prompt and response."""
    if not headerless or len(columns.all) != 2:
        return None
    warnings.add("The first column was taken as the prompt and the second as the reply.")
    return DatasetFormat("prompt_completion", {"prompt": columns.all[0], "response": columns.all[1]})


def _is_list(value: object) -> bool:
    return isinstance(parse_json(value), list)


def _conversation_columns(columns: TableColumns) -> list[str]:
    """Return the columns that could hold a whole conversation."""
    holding = [column for column in columns.all if holds_messages(columns.first_values[column])]
    named = [column for column in columns.named(names.CONVERSATION) if _is_list(columns.first_values[column])]
    return named or [column for column in holding if not names.is_among(column, names.PREFERENCE | names.RESPONSE)]


def _detect_preferences(columns: TableColumns, warnings: WarningLog) -> DatasetFormat | None:
    """Recognise a table with `chosen` and `rejected` columns."""
    if len(columns.named(names.PREFERENCE)) < 2:
        return None
    chosen = columns.find("chosen")
    roles = {"response": chosen}
    if prompts := columns.named(names.PROMPT) or columns.named(names.CONTEXT):
        roles |= {"prompt": prompts[0]} | _context_role(columns, prompts[0], chosen)
    elif conversations := _conversation_columns(columns):
        roles["messages"] = conversations[0]
    elif not holds_messages(columns.first_values[chosen]):
        return None
    warnings.add("These are preference pairs: the chosen reply is trained, and the rejected one is not used.")
    return DatasetFormat("preference", roles)


def _detect_conversations(columns: TableColumns) -> DatasetFormat | None:
    """Recognise a table with exactly one column of messages."""
    found = _conversation_columns(columns)
    responses = columns.named(names.RESPONSE)
    if len(found) != 1:
        return None
    first = parse_json(columns.first_values[found[0]])
    # Beside a response column, the messages are only the prompt, unless their name and last turn say otherwise.
    if responses and not (names.is_among(found[0], names.CONVERSATION) and _ends_in_a_reply(first)):
        if columns.named(names.PROMPT) or len(responses) > 1:
            return None
        return DatasetFormat("messages", {"messages": found[0], "response": responses[0]})
    is_sharegpt = (
        isinstance(first, list) and bool(first) and isinstance(first[0], dict) and first[0].get("from") is not None
    )
    return DatasetFormat("sharegpt" if is_sharegpt else "messages", {"messages": found[0]})


def _ends_in_a_reply(value: object) -> bool:
    try:
        return [message["role"] for message in as_messages(value)][-1:] == ["assistant"]
    except RowError:
        return False


def _detect_plain_text(columns: TableColumns) -> DatasetFormat | None:
    """Recognise a table with a single column of content, apart from metadata."""
    content_columns = [
        column
        for column in columns.all
        if not names.is_among(column, names.METADATA) and not column.startswith(("Unnamed", "__"))
    ]
    if len(content_columns) != 1 or names.is_among(content_columns[0], names.PROMPT | names.RESPONSE | names.CONTEXT):
        return None
    if len(columns.all) == 1 or names.is_among(content_columns[0], names.TEXT):
        return DatasetFormat("text", {"text": content_columns[0]})
    return None


def _detect_pairs(columns: TableColumns, requested: Columns) -> DatasetFormat:
    """Find the prompt and response columns, or raise an error that asks the user to choose."""

    prompts = [columns.find(requested.prompt)] if requested.prompt else []
    responses = [columns.find(requested.response)] if requested.response else []
    mention_response = columns.mentioning(names.RESPONSE)
    responses = responses or _first_match(
        columns.named(names.RESPONSE), mention_response, columns.named(names.LABEL), without=prompts
    )
    texts = columns.named(names.TEXT)
    prompts = prompts or _first_match(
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
    if len(columns.all) == 2 and (named := requested.prompt or requested.response):
        other = [column for column in columns.all if column != columns.find(named)]
        prompts = prompts or other
        responses = responses or other
    # A name that merely mentions an answer ("wrong answer", "answer id") is trusted only when it is all there is.
    guessed = (
        not requested.response
        and responses == mention_response
        and not columns.named(names.RESPONSE)
        and len(columns.all) > 2
    )
    if len(prompts) != 1 or len(responses) != 1 or guessed:
        raise _column_choice_error(columns.all, prompts, responses)
    prompt = prompts[0]
    response = responses[0]
    if prompt == response:
        raise InputError("One column in two roles", f"'{prompt}' is both prompt and response.", "Name two columns.")
    context = {"context": columns.find(requested.context)} if requested.context else {}
    if requested.context is None:
        context = _context_role(columns, prompt, response)
    roles = {"prompt": prompt, **context, "response": response}
    return DatasetFormat(_pair_format_name(roles), roles)


def _first_match(*tiers: list[str], without: list[str]) -> list[str]:
    """Return the first tier of candidate columns that has any left once those in `without` are taken out."""
    for tier in tiers:
        if remaining := [column for column in tier if column not in without]:
            return remaining
    return []


def _context_role(columns: TableColumns, prompt: str, response: str) -> dict[str, str]:
    """Return `{"context": column}` if the table has a context column to spare, and otherwise no role."""
    found = [column for column in columns.named(names.CONTEXT) if column not in (prompt, response)]
    return {"context": found[0]} if found else {}


def _pair_format_name(roles: dict[str, str]) -> str:
    prompt = names.normalise(roles["prompt"])
    response = names.normalise(roles["response"])
    if prompt == "instruction":
        return "dolly" if names.normalise(roles.get("context", "")) == "context" else "alpaca"
    if response in names.LABEL:
        return "text_label"
    return "question_answer" if prompt.startswith("question") else "prompt_completion"


def _column_choice_error(columns: list[str], prompts: list[str], responses: list[str]) -> ColumnChoiceError:
    """Return the error that lists the candidate columns, and the flags that choose among them."""
    prompts = prompts or [column for column in columns if column not in responses] or columns
    responses = responses or [column for column in columns if [column] != prompts] or columns
    if len(columns) == 1:
        cause = f"There is only the column {join_names(columns)}, and pairs need two."
        next_step = f"Add the other column, or train on plain text with --text-column {shlex.quote(columns[0])}."
        return ColumnChoiceError("A column is missing", cause, next_step, columns, [], [])
    response = next((column for column in responses if column != prompts[0]), responses[0])
    return ColumnChoiceError(
        "Which columns should be trained on?",
        f"The prompt could be {join_names(prompts, 'or')}, and the reply {join_names(responses, 'or')}.",
        f"Name them, as in --prompt-column {shlex.quote(prompts[0])} --response-column {shlex.quote(response)}. "
        "For plain text, use --text-column.",
        columns,
        prompts,
        responses,
    )


def join_names(columns: list[str], conjunction: str = "and") -> str:
    """Return the column names as a phrase, such as "'a', 'b' and 'c'"."""
    quoted = [f"'{column[:60]}'" for column in columns[:20]] or ["none"]
    return quoted[0] if len(quoted) == 1 else f"{', '.join(quoted[:-1])} {conjunction} {quoted[-1]}"

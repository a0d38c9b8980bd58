"""This module recognises what a table's columns mean."""

import shlex
from dataclasses import replace

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.objectives import ObjectiveName
from finetune_engine.contract.spec import Columns
from finetune_engine.data import names
from finetune_engine.data.cells import as_flag, is_blank, parse_json
from finetune_engine.data.columns import TableColumns, column_choice_error, join_names
from finetune_engine.data.content_parts import are_parts
from finetune_engine.data.formats import DatasetFormat
from finetune_engine.data.messages import as_messages, holds_messages
from finetune_engine.data.records import Row, RowError, WarningLog


def recognise(
    sample: list[Row], requested: Columns, headerless: bool, warnings: WarningLog, objective: ObjectiveName = "sft"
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
    elif objective == "grpo" and (prompts := _detect_prompts_alone(columns, requested)):
        detected = prompts
    elif is_pair_requested:
        detected = _detect_pairs(columns, requested)
    else:
        detected = (
            _detect_preferences(columns)
            or _detect_conversations(columns)
            or _detect_plain_text(columns)
            or _detect_headerless_pairs(columns, headerless, warnings)
            or _detect_pairs(columns, requested)
        )
    if detected.name != "text":
        detected = _with_optional_roles(detected, columns, requested)
        if objective != "grpo":  # A reward may read any column.
            _warn_of_unused_columns(detected, columns, warnings)
        if objective == "sft" and "rejected" in detected.roles:
            warnings.add(
                "These are preference pairs: the chosen reply is trained, and the rejected one is not used. "
                "To learn from both, set objective=dpo."
            )
    named = {"text": requested.text, "prompt": requested.prompt, "context": requested.context}
    detected = replace(detected, json_roles=frozenset(role for role, column in named.items() if column))
    for role in named:
        if role in detected.roles and role not in detected.json_roles:
            _require_flat(columns, role, detected.roles[role])
    return detected, columns.all


def _require_flat(columns: TableColumns, role: str, column: str) -> None:
    """Raise an error if a column of lists or objects would be written into the prompt without being asked for."""
    if not columns.is_nested(column) or are_parts(columns.first_values[column]):
        return
    leave_out = ", or leave it out with --set columns.context=" if role == "context" else ""
    raise InputError(
        "A column is not text",
        f"'{column}' holds lists or objects.",
        f"Flatten it, or train on it as JSON with --set {shlex.quote(f'columns.{role}={column}')}{leave_out}.",
    )


def _with_optional_roles(detected: DatasetFormat, columns: TableColumns, requested: Columns) -> DatasetFormat:
    """Return the format with the columns that may accompany any conversation added, such as its tools."""
    candidates = {
        "system": columns.named(names.SYSTEM),
        "tools": columns.named(names.TOOLS),
        "template_kwargs": columns.named(names.TEMPLATE_KWARGS),
        "rejected": columns.named(names.REJECTED),
        "is_good": [column for column in columns.named(names.IS_GOOD) if _judges_replies(columns, column)],
    }
    if requested.is_good is not None:
        candidates["is_good"] = [columns.find(requested.is_good)] if requested.is_good else []
    if "prompt" in detected.roles:
        histories = columns.named(names.HISTORY | names.CONVERSATION)
        candidates["history"] = [column for column in histories if _is_list(columns.first_values[column])]
    roles = dict(detected.roles)
    for role, found in candidates.items():
        if found and found[0] not in detected.roles.values():
            roles[role] = found[0]
    return DatasetFormat(detected.name, roles)


def _judges_replies(columns: TableColumns, column: str) -> bool:
    """Return whether a column marks replies as good or bad. A `label` of 0 and 1 may as well be a class."""
    values = columns.values[column]
    is_boolean = all(str(value).strip().lower() in ("true", "false") for value in values)
    are_flags = is_boolean if names.is_among(column, names.LABEL) else all(as_flag(one) is not None for one in values)
    return bool(values) and are_flags


def _warn_of_unused_columns(detected: DatasetFormat, columns: TableColumns, warnings: WarningLog) -> None:
    unused = [
        column
        for column in columns.all
        if column not in detected.roles.values()
        and not is_blank(columns.first_values[column])
        and not names.is_among(column, names.METADATA | names.MEDIA)
    ]
    if unused:
        can_add_context = "prompt" in detected.roles and "context" not in detected.roles
        hint = " columns.context adds one to the prompt." if can_add_context else ""
        warnings.add(f"The model does not see {join_names(unused)}.{hint}")
    for column in set(unused) & set(columns.named(names.IS_GOOD)):
        if {as_flag(value) for value in columns.values[column]} == {True, False}:
            warnings.add(f"If '{column}' marks replies as good or bad, add --set columns.is_good={column}.")


def _detect_prompts_alone(columns: TableColumns, requested: Columns) -> DatasetFormat | None:
    """Recognise a table of prompts, none of whose other columns is named as a reply."""
    if requested.response or columns.named(names.RESPONSE | names.LABEL | names.CHOSEN):
        return None
    prompts = [columns.find(requested.prompt)] if requested.prompt else columns.named(names.PROMPT)
    prompts = prompts or (columns.all if len(columns.all) == 1 and not _conversation_columns(columns) else [])
    if len(prompts) != 1:
        return None
    context = {"context": columns.find(requested.context)} if requested.context else {}
    if requested.context is None:
        context = _context_role(columns, prompts[0], "")
    return DatasetFormat("prompts", {"prompt": prompts[0], **context})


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


def _detect_preferences(columns: TableColumns) -> DatasetFormat | None:
    """Recognise a table with `chosen` and `rejected` columns."""
    if not (columns.named(names.CHOSEN) and columns.named(names.REJECTED)):
        return None
    chosen = columns.named(names.CHOSEN)[0]
    roles = {"response": chosen}
    if prompts := columns.named(names.PROMPT) or columns.named(names.CONTEXT):
        roles |= {"prompt": prompts[0]} | _context_role(columns, prompts[0], chosen)
    elif conversations := _conversation_columns(columns):
        roles["messages"] = conversations[0]
    elif not holds_messages(columns.first_values[chosen]):
        return None
    return DatasetFormat("preference", roles)


def _detect_conversations(columns: TableColumns) -> DatasetFormat | None:
    """Recognise a table with exactly one column of messages."""
    found = _conversation_columns(columns)
    responses = columns.named(names.RESPONSE)
    if len(found) != 1:
        return None
    first = parse_json(columns.first_values[found[0]])
    if not responses and not any(map(_has_a_reply, columns.values[found[0]])):
        responses = columns.named(names.LABEL)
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
    return _roles_in(value)[-1:] == ["assistant"]


def _has_a_reply(value: object) -> bool:
    return "assistant" in _roles_in(value)


def _roles_in(value: object) -> list[str]:
    try:
        return [message["role"] for message in as_messages(value)]
    except RowError:
        return []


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
    queries = [column for column in columns.all if columns.holds_sql(column)] if len(columns.all) > 1 else []
    responses = responses or _first_match(
        columns.named(names.RESPONSE), mention_response, columns.named(names.LABEL), queries, without=prompts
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
    # A name that merely mentions an answer ("draft answer") is trusted only when it is all there is.
    guessed = (
        not requested.response
        and responses == mention_response
        and not columns.named(names.RESPONSE)
        and len(columns.all) > 2
    )
    if len(prompts) != 1 or len(responses) != 1 or guessed:
        raise column_choice_error(columns, prompts, responses)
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

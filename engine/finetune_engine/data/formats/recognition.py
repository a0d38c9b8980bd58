"""Recognises what a table's columns mean. The roles that the user names are taken first."""

import shlex
from dataclasses import replace

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.objectives import Reward
from finetune_engine.contract.spec import OPTIONAL_COLUMNS, Spec
from finetune_engine.data import annotations, names
from finetune_engine.data.cells import as_flag, parse_json
from finetune_engine.data.formats.columns import MissingColumnError, TableColumns, join_names
from finetune_engine.data.formats.content_parts import are_parts
from finetune_engine.data.formats.dataset_format import DatasetFormat, holds_segments
from finetune_engine.data.formats.fields import places_in, template_of, with_places
from finetune_engine.data.formats.messages import as_messages, holds_messages
from finetune_engine.data.formats.questions import column_question
from finetune_engine.data.records import RowError, WarningLog


def recognise(columns: TableColumns, spec: Spec, headerless: bool, warnings: WarningLog) -> DatasetFormat:
    """Return a table's format. Raise an error if more than one is plausible."""
    if text_column := _named_text(columns, spec):
        detected = DatasetFormat("text", {"text": text_column}, frozenset({"text"} if spec.columns.text else ()))
    else:
        named = named_format(columns, spec)
        found = _detect(columns, named, spec, headerless, warnings)
        detected = replace(
            named.with_roles(found.roles), name=found.name, reply_fields=named.reply_fields or found.reply_fields
        )
        detected = with_optional_roles(found if found.name == "text" else detected, columns, spec)
        detected = _with_annotations(detected, columns) if spec.reads_annotations else detected
    for role in ("text", "prompt", "context"):
        is_composed = role == "prompt" and not detected.roles.keys().isdisjoint(("tokens", "prompt_template"))
        if role in detected.roles and role not in detected.json_roles and not is_composed:
            _require_flat(columns, role, detected.roles[role])
    _warn_of_unused_columns(detected, columns, warnings)
    if spec.objective_info.imitates_replies and "rejected" in detected.roles:
        warnings.add(
            "These are preference pairs: the chosen reply is trained, and the rejected one is not used. "
            "To learn from both, set objective=dpo."
        )
    return detected


def named_format(columns: TableColumns, spec: Spec) -> DatasetFormat:
    """Return the roles that the user has named, as a format that may still lack others."""
    roles = _named_prompt(columns, spec)
    replies = columns.find_several(spec.columns.response) if spec.columns.response else {}
    if replies:
        roles["response"] = ",".join(replies if len(replies) > 1 else replies.values())
    roles |= {role: columns.find(name) for role in OPTIONAL_COLUMNS if (name := getattr(spec.columns, role))}
    json_roles = frozenset(roles.keys() & {"prompt", "context"})
    named = DatasetFormat("", roles, json_roles, replies if len(replies) > 1 else {})
    if twice := [column for column in named.input_columns if column in replies.values()]:
        raise InputError("One column in two roles", f"'{twice[0]}' is both prompt and response.", "Name two columns.")
    return named


def _named_prompt(columns: TableColumns, spec: Spec) -> dict[str, str]:
    listed = list(columns.find_several(spec.columns.prompt).values()) if spec.columns.prompt else []
    if not (template := spec.prompt_template or (template_of(listed) if len(listed) > 1 else None)):
        return {"prompt": listed[0]} if listed else {}
    hint = "Write a column as {name}, and a brace that is only text twice, as {{ and }}."
    try:
        places = {place: columns.find(place) for place in places_in(template)}
    except MissingColumnError as error:
        raise MissingColumnError("prompt_template names an unknown column", error.cause, hint) from None
    if not places:
        raise InputError("prompt_template names no column", "Every row would have the same prompt.", hint)
    if left_out := [column for column in listed if column not in places.values()]:
        cause = f"columns.prompt has {join_names(left_out)}, and prompt_template has no place for that."
        raise InputError("The prompt is described twice", cause, "Add it to the template, or unset columns.prompt.")
    return {"prompt": ",".join(places.values()), "prompt_template": with_places(template, places)}


def _named_text(columns: TableColumns, spec: Spec) -> str | None:
    requested = spec.columns
    if not (requested.prompt or requested.response or spec.prompt_template):
        name = requested.text or (requested.text_if_present if requested.text_if_present in columns.all else None)
        return columns.find(name) if name else None
    if requested.text:
        raise InputError(
            "Too many columns were named",
            "A text column means plain text; a prompt and a response column mean pairs.",
            "Give either --text-column, or --prompt-column and --response-column.",
        )
    return None


def _detect(
    columns: TableColumns, named: DatasetFormat, spec: Spec, headerless: bool, warnings: WarningLog
) -> DatasetFormat:
    """Return the format's name, with those of the prompt and the response that the user has not named."""
    free = columns.without(named.columns)
    if spec.objective_info.samples_replies and (prompts := _detect_prompts_alone(free, named, spec)):
        return prompts
    if preferences := _detect_preferences(free, named):
        return preferences
    if named.roles.keys() & {"prompt", "response"}:
        return _detect_pairs(columns, named, spec)
    return (
        _detect_segments(free)
        or _detect_conversations(free)
        or _detect_plain_text(columns)
        or _detect_text_pairs(free)
        or _detect_annotated_text(free)
        or (_detect_headerless_pairs(columns, warnings) if headerless else None)
        or _detect_pairs(columns, named, spec)
    )


def _with_annotations(detected: DatasetFormat, columns: TableColumns) -> DatasetFormat:
    """Return the format with its response read as spans or as a set of labels, if that is what it holds."""
    prompt, response = detected.roles.get("prompt"), detected.roles.get("response")
    if not (prompt and response):
        return detected
    if detected.reply_fields:
        return replace(detected, has_annotations=all(map(columns.marks_a_label, detected.reply_fields.values())))
    values = columns.values.get(response, [])
    lists = [items for value in values if (items := annotations.as_list(value)) is not None]
    if len(lists) < len(values) or not (lists or names.is_among(response, names.ANNOTATIONS)):
        return detected
    if names.is_among(prompt, names.TOKENS) and annotations.are_words(columns.first_value(prompt)):
        return replace(detected.with_roles({"tokens": prompt}), has_annotations=True)
    kinds = [annotations.are_spans, *([] if names.is_among(response, names.RESPONSE) else [annotations.are_words])]
    return replace(detected, has_annotations=any(all(map(is_kind, filter(None, lists))) for is_kind in kinds))


def _detect_text_pairs(columns: TableColumns) -> DatasetFormat | None:
    """Recognise two texts with one label or number, as in sentence similarity and natural language inference."""
    pair = names.text_pair(columns.all)
    others = [one for one in columns.without(pair).all if columns.is_trainable(one) and columns.holds_words(one)]
    targets = [one for one in others if names.mentions(one, names.LABEL | names.QUANTITY | {"duplicate"})]
    if not pair or len(targets) != 1 or columns.named(names.RESPONSE | names.CONTEXT):
        return None
    roles = {"prompt": ",".join(pair), "prompt_template": template_of(pair), "response": targets[0]}
    return DatasetFormat("text_label", roles)


def _detect_annotated_text(columns: TableColumns) -> DatasetFormat | None:
    """Recognise tokens with their tags, and a text with its spans, its tags, its rating or its one-hot labels."""
    tokens = [one for one in columns.named(names.TOKENS) if annotations.are_words(columns.first_value(one))]
    marks = columns.named(names.ANNOTATIONS)
    spans = [one for one in marks if any(map(annotations.are_spans, columns.values[one]))]
    if len(tokens) == len(marks) == 1 and not spans:
        return DatasetFormat("tagged_tokens", {"prompt": tokens[0], "response": marks[0]})
    content = [one for one in columns.all if not (names.is_among(one, names.METADATA) or columns.identifies_rows(one))]
    texts = [one for one in content if names.mentions(one, names.TEXT | {"data", "comment", "tweet", "message"})]
    texts = [one for one in texts if not columns.holds_flags(one) and not columns.is_nested(one)]
    if len(texts) != 1 or columns.named(names.RESPONSE):
        return None
    if len(spans) == 1:
        return DatasetFormat("spans", {"prompt": texts[0], "response": spans[0]})
    others = [one for one in content if one != texts[0]]
    if len(others) > 1 and all(map(columns.marks_a_label, others)) and not columns.named(names.LABEL):
        fields = {one: one for one in others}
        return DatasetFormat("text_label", {"prompt": texts[0], "response": ",".join(others)}, reply_fields=fields)
    is_annotation = len(others) == 1 and names.is_among(others[0], names.ANNOTATIONS - names.LABEL - {"labels"})
    if is_annotation or (len(others) == 1 and names.mentions(others[0], names.QUANTITY)):
        return DatasetFormat("text_label", {"prompt": texts[0], "response": others[0]})
    return None


def _require_flat(columns: TableColumns, role: str, column: str) -> None:
    """Raise an error if a column of lists or objects would be written into the prompt without being asked for."""
    if not columns.is_nested(column) or are_parts(columns.first_value(column)):
        return
    leave_out = ", or leave it out with --set columns.context=" if role == "context" else ""
    raise InputError(
        "A column is not text",
        f"'{column}' holds lists or objects.",
        f"Name one of its fields, as {column}.KEY, or train on it as JSON with "
        f"--set {shlex.quote(f'columns.{role}={column}')}{leave_out}.",
    )


def with_optional_roles(detected: DatasetFormat, columns: TableColumns, spec: Spec) -> DatasetFormat:
    """Return the format with the columns that may accompany any conversation added, such as its tools."""
    if detected.name == "text":
        return detected
    free = columns.without(detected.columns)
    candidates = {
        "system": free.named(names.SYSTEM),
        "tools": [column for column in free.named(names.TOOLS) if _may_hold_json(free, column)],
        "template_kwargs": free.named(names.TEMPLATE_KWARGS),
        "rejected": free.named(names.REJECTED),
        "is_good": [column for column in free.named(names.IS_GOOD) if _judges_replies(free, column)],
    }
    prompt = detected.roles.get("prompt")
    if prompt:
        histories = free.named(names.HISTORY | names.CONVERSATION)
        candidates["history"] = [column for column in histories if _is_list(free.first_value(column))]
    if not prompt or ("prompt_template" not in detected.roles and holds_messages(columns.first_value(prompt))):
        detected = replace(detected, roles={role: one for role, one in detected.roles.items() if role != "context"})
    elif "prompt_template" not in detected.roles:
        candidates["context"] = free.named(names.CONTEXT)
    # The keys that are set have been applied, or say that there is no such column.
    unset = [role for role, found in candidates.items() if found and getattr(spec.columns, role, None) is None]
    return _with_winner(detected.with_roles({role: candidates[role][0] for role in unset}), free, spec)


def _with_winner(detected: DatasetFormat, free: TableColumns, spec: Spec) -> DatasetFormat:
    """Add the column that picks the better of two replies which the user has named, or check the one that is given."""
    roles = detected.roles
    replies = (roles.get("response", ""), roles.get("rejected", ""))
    if "winner" not in roles:
        found = _winner_columns(free, replies) if spec.columns.rejected and spec.columns.winner is None else []
        return detected.with_roles({"winner": found[0]}) if len(found) == 1 else detected
    if not all(replies):
        cause = f"'{roles['winner']}' is to pick one of two replies."
        raise InputError("The data has no pairs", cause, "Name them with columns.response and columns.rejected.")
    if not _picks_between(free, roles["winner"], replies):
        values = join_names(sorted(set(map(str, free.values[roles["winner"]]))))
        cause = f"'{roles['winner']}' holds {values}, and the replies are in {join_names(list(replies))}."
        next_step = "Rename those two columns so that each ends in the value that picks it, as response_0 ends in 0."
        raise InputError("It is unclear which reply is the better one", cause, next_step)
    return detected


def _winner_columns(columns: TableColumns, replies: tuple[str, str]) -> list[str]:
    """Return the columns that pick a reply. One such as "response_0_is_better" says yes or no, and its 1 is no name."""
    return [
        one
        for one in columns.all
        if names.mentions(one, names.WINNER)
        and not names.mentions(one, frozenset({"is"}))
        and not any(names.normalise(reply) in names.normalise(one) for reply in replies if reply[-1:].isdecimal())
        and _picks_between(columns, one, replies)
    ]


def _picks_between(columns: TableColumns, column: str, replies: tuple[str, str]) -> bool:
    """Return whether a column's values name the replies. Where one is never named, other values may be meant for it."""
    picked = {names.picked_by(value, replies) for value in columns.values[column]}
    others = {str(value).strip() for value in columns.values[column] if names.picked_by(value, replies) is None}
    is_a_scale = sum(one.lstrip("-").removesuffix(".0").isdecimal() for one in others) > 1  # One may mark a tie.
    return not is_a_scale and (picked >= {0, 1} or picked in ({0}, {1}))


def _may_hold_json(columns: TableColumns, column: str) -> bool:
    values = columns.values[column]
    return not values or any(str(value).lstrip().startswith(("[", "{")) for value in values)


def _judges_replies(columns: TableColumns, column: str) -> bool:
    """Return whether a column marks replies as good or bad. A `label` of 0 and 1 may as well be a class."""
    values = columns.values[column]
    is_boolean = all(str(value).strip().lower() in ("true", "false") for value in values)
    are_flags = is_boolean if names.is_among(column, names.LABEL) else all(as_flag(one) is not None for one in values)
    return bool(values) and are_flags


def _warn_of_unused_columns(detected: DatasetFormat, columns: TableColumns, warnings: WarningLog) -> None:
    unused = [column for column in columns.left_out(detected.columns) if not columns.identifies_rows(column)]
    if unused:
        hint = " columns.prompt may list several columns." if "prompt" in detected.roles else ""
        warnings.add(f"The model does not see {join_names(unused)}.{hint}")


def _detect_prompts_alone(free: TableColumns, named: DatasetFormat, spec: Spec) -> DatasetFormat | None:
    """Recognise a table of prompts, none of whose other columns is named as a reply. It may have references."""
    if "response" in named.roles or free.named(names.RESPONSE | names.LABEL | names.CHOSEN):
        return None
    prompts = [named.roles["prompt"]] if "prompt" in named.roles else free.named(names.PROMPT)
    prompts = prompts or (free.all if len(free.all) == 1 and not _conversation_columns(free) else [])
    if len(prompts) != 1:
        return None
    references = free.without(prompts).named(names.REFERENCE) + free.nested_named(names.REFERENCE)
    if len(references) == 1 and spec.reward and Reward.parse(spec.reward).needs_reference:
        return DatasetFormat("prompts", {"prompt": prompts[0], "response": references[0]})
    return DatasetFormat("prompts", {"prompt": prompts[0]})


def _detect_headerless_pairs(columns: TableColumns, warnings: WarningLog) -> DatasetFormat | None:
    """Take the two columns of a table without a header as prompt and response, unless labels come first."""
    if len(columns.all) != 2:
        return None
    first, second = columns.all
    are_single_words = all(len(str(value).split()) == 1 for value in columns.values[first])
    if are_single_words and columns.holds_words(first) and columns.repeats(first) and columns.varies(second):
        warnings.add("The second column was taken as the prompt and the first, which repeats, as its label.")
        return DatasetFormat("text_label", {"prompt": second, "response": first})
    warnings.add("The first column was taken as the prompt and the second as the reply.")
    return DatasetFormat("prompt_completion", {"prompt": first, "response": second})


def _detect_segments(columns: TableColumns) -> DatasetFormat | None:
    found = [one for one in columns.named(frozenset({"segments"})) if any(map(holds_segments, columns.values[one]))]
    return DatasetFormat("text", {"segments": found[0]}) if found else None


def _is_list(value: object) -> bool:
    return isinstance(parse_json(value), list)


def _conversation_columns(columns: TableColumns) -> list[str]:
    """Return the columns that could hold a whole conversation."""
    holding = [column for column in columns.all if holds_messages(columns.first_value(column))]
    named = [column for column in columns.named(names.CONVERSATION) if _is_list(columns.first_value(column))]
    return named or [column for column in holding if not names.is_among(column, names.PREFERENCE | names.RESPONSE)]


def _detect_preferences(free: TableColumns, named: DatasetFormat) -> DatasetFormat | None:
    """Recognise a table with a chosen and a rejected reply, or with two replies and a column that picks one."""
    roles = _reply_pair(free, named)
    if not roles or named.reply_fields:
        return None
    if "prompt" in named.roles:
        return DatasetFormat("preference", roles)
    if prompts := free.named(names.PROMPT) or free.named(names.CONTEXT):
        return DatasetFormat("preference", {"prompt": prompts[0]} | roles)
    if conversations := _conversation_columns(free.without(roles.values())):
        return DatasetFormat("preference", {"messages": conversations[0]} | roles)
    # Each cell may also be a whole record, with its own `messages` and `tools`.
    inner = {role: free.look_up(f"{roles[role]}.messages") or roles[role] for role in ("response", "rejected")}
    if tools := free.look_up(f"{roles['response']}.tools"):
        inner["tools"] = tools
    is_whole = holds_messages(free.first_value(named.roles.get("response", inner["response"])))
    return DatasetFormat("preference", roles | inner) if is_whole else None


def _reply_pair(free: TableColumns, named: DatasetFormat) -> dict[str, str]:
    """Return the roles of a table's two replies, or none if it has no such pair."""
    if "response" in named.roles:
        has_no_prompt = not free.named(names.PROMPT | names.CONTEXT | names.TEXT) and "rejected" in named.roles
        return {role: named.roles[role] for role in ("response", "rejected") if has_no_prompt}
    rejected = [named.roles["rejected"]] if "rejected" in named.roles else free.named(names.REJECTED)
    if (chosen := free.named(names.CHOSEN)) and rejected:
        return {"response": chosen[0], "rejected": rejected[0]}
    if (both := names.alternatives(free.all)) and not free.named(names.RESPONSE):
        winners = [named.roles["winner"]] if "winner" in named.roles else _winner_columns(free, (both[0], both[1]))
        if len(winners) == 1:
            return {"response": both[0], "rejected": both[1], "winner": winners[0]}
    return {}


def _detect_conversations(columns: TableColumns) -> DatasetFormat | None:
    """Recognise a table with exactly one column of messages."""
    found = _conversation_columns(columns)
    responses = columns.named(names.RESPONSE)
    if len(found) != 1:
        return None
    first = parse_json(columns.first_value(found[0]))
    if not responses and not any("assistant" in _roles_in(value) for value in columns.values[found[0]]):
        responses = columns.named(names.LABEL)
        if not responses and names.is_among(found[0], names.PROMPT):
            return None
    # Beside a response column, the messages are only the prompt, unless their name and last turn say otherwise.
    if responses and not (names.is_among(found[0], names.CONVERSATION) and _roles_in(first)[-1:] == ["assistant"]):
        if columns.named(names.PROMPT) or len(responses) > 1:
            return None
        return DatasetFormat("messages", {"messages": found[0], "response": responses[0]})
    is_sharegpt = (
        isinstance(first, list) and bool(first) and isinstance(first[0], dict) and first[0].get("from") is not None
    )
    return DatasetFormat("sharegpt" if is_sharegpt else "messages", {"messages": found[0]})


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


def _detect_pairs(columns: TableColumns, named: DatasetFormat, spec: Spec) -> DatasetFormat:
    """Find the prompt and response columns, or raise an error that asks the user to choose."""
    free = columns.without(named.columns)
    prompts, responses = ([named.roles[role]] if role in named.roles else [] for role in ("prompt", "response"))
    is_one_named = bool(prompts or responses)
    mention_response = free.mentioning(names.RESPONSE)
    queries = [column for column in free.all if free.holds_sql(column)] if len(columns.all) > 1 else []
    responses = responses or free.named(names.RESPONSE) or mention_response or free.named(names.LABEL) or queries
    texts = free.named(names.TEXT)
    prompts = prompts or _first_match(
        free.named(names.PROMPT),
        free.named(names.CONTEXT),
        [column for column in texts if not names.is_among(column, names.METADATA)] or texts,
        [column for column in free.mentioning(names.PROMPT | names.CONTEXT) if column not in free.named(names.SYSTEM)],
        [
            one
            for one in free.named(names.CONVERSATION)
            if is_one_named and _roles_in(free.first_value(one))[-1:] == ["user"]
        ],
        without=responses,
    )
    if is_one_named and len(columns.all) == 2 and len(free.all) == 1:
        prompts = prompts or free.all
        responses = responses or free.all
    # A name that merely mentions an answer ("draft answer") is trusted only when it is all there is.
    guessed = responses == mention_response and not columns.named(names.RESPONSE) and len(columns.all) > 2
    if len(prompts) != 1 or len(responses) != 1 or guessed:
        raise column_question(columns, prompts, responses)
    contexts = [] if "prompt_template" in named.roles else free.without(prompts).named(names.CONTEXT)
    name = _pair_format_name(prompts[0], named.roles.get("context", "".join(contexts[:1])), responses[0])
    # A title often says more about a text's class than the text does.
    if name == "text_label" and not is_one_named and prompts[0] in texts:
        contexts = contexts or [column for column in free.named(names.TITLE) if free.varies(column)]
    context = {"context": contexts[0]} if contexts and not is_one_named and spec.columns.context is None else {}
    return DatasetFormat(name, {"prompt": prompts[0], **context, "response": responses[0]})


def _first_match(*tiers: list[str], without: list[str]) -> list[str]:
    """Return the first tier of candidate columns that has any left once those in `without` are taken out."""
    for tier in tiers:
        if remaining := [column for column in tier if column not in without]:
            return remaining
    return []


def _pair_format_name(prompt: str, context: str, response: str) -> str:
    prompt, context, response = map(names.normalise, (prompt, context, response))
    if prompt == "instruction":
        return "dolly" if context == "context" else "alpaca"
    if response in names.LABEL:
        return "text_label"
    return "question_answer" if prompt.startswith("question") else "prompt_completion"

"""Asks which columns to train on, with the best suggestion and an example of what it would give."""

import contextlib
import shlex

from finetune_engine.contract.errors import ColumnChoiceError, InputError
from finetune_engine.contract.spec import Spec
from finetune_engine.data import names
from finetune_engine.data.cells import as_flag, as_text, is_blank, without_surrogates
from finetune_engine.data.formats.columns import TableColumns, join_names
from finetune_engine.data.formats.dataset_format import DatasetFormat
from finetune_engine.data.formats.fields import cell_at, fill, template_of
from finetune_engine.data.formats.messages import as_messages, holds_messages
from finetune_engine.data.records import RowError

_TITLE = "Which columns hold the prompt and the reply?"
_SHOWN_CHARACTERS = 70


def column_question(columns: TableColumns, prompts: list[str], responses: list[str]) -> InputError:
    """Return the error for columns that cannot be recognised. `prompts` and `responses` are what names suggest."""
    if len(columns.all) == 1 and not columns.is_nested(columns.all[0]):
        cause = f"There is only the column {join_names(columns.all)}, and pairs need two."
        next_step = f"Add the other column, or train on plain text with --text-column {shlex.quote(columns.all[0])}."
        next_step += " Prompts alone can be trained with a reward, by objective=grpo."
        return ColumnChoiceError("A column is missing", cause, next_step, columns.all, [], [])
    likely = responses or _likely_replies(columns, prompts)
    has_a_reply = responses or not all(map(columns.holds_flags, likely))
    flags = [] if has_a_reply else [column for column in columns.all if columns.holds_flags(column)]
    responses = [",".join(flags)] if len(flags) > 1 else likely
    prompts, responses = _guess_by_content(columns, prompts, responses)
    if not prompts and (media := [column for column in columns.all if columns.holds_media(column)]):
        return _media_error(media[0])
    # A column that is called "A" is more likely an option than the answer.
    return _question(columns, prompts, sorted(responses, key=lambda column: len(column) == 1), "")


def require_sound_reading(columns: TableColumns, found: DatasetFormat, spec: Spec, headerless: bool) -> None:
    """Raise an error if the table's content speaks against training on it in this way.

    Only a run that is being set up is checked, since one that has started keeps its columns.
    """
    if not spec.prompt_template and (media := [one for one in found.input_columns if columns.holds_media(one)]):
        raise _media_error(media[0])
    if found.name != "text" and not spec.objective_info.samples_replies and spec.columns.is_good is None:
        _require_no_hidden_judgement(columns.without(found.columns))
    is_named = spec.columns.prompt or "prompt_template" in found.roles or spec.columns.context is not None
    if is_named or found.reply_fields or found.has_annotations or not {"prompt", "response"} <= found.roles.keys():
        return
    prompt, reply = found.roles["prompt"], found.roles["response"]
    if headerless and not spec.columns.response and _look_reversed(columns, prompt, reply):
        raise _question(columns, [reply, prompt], [prompt, reply], "The reply seems to come first. ")
    left_out = list(columns.left_out(found.columns))
    may_be_about_media = columns.repeats(prompt) or columns.holds_questions(prompt)
    if may_be_about_media and (media := [one for one in left_out if columns.holds_media(one)]):
        raise InputError(
            "The replies may depend on pictures or sound",
            f"'{media[0]}' holds images, audio or video, or their files' paths, and the model would not get them.",
            f"If '{prompt}' alone is enough for the reply, add --prompt-column {shlex.quote(prompt)}.",
        )
    inputs = [one for one in _likely_inputs(columns, prompt, [reply]) if one in left_out]
    is_guess_weak = columns.holds_words(reply) or (columns.repeats(prompt) and "context" not in found.roles)
    if needed := [one for one in inputs if is_guess_weak or names.mentions(one, names.TEXT | names.CONTEXT)]:
        doubt = f"The reply may depend on {join_names(needed)}, which the model would not see. "
        raise _question(columns, [prompt], [reply], doubt)


def _require_no_hidden_judgement(unused: TableColumns) -> None:
    """Raise an error if a `label` of 0 and 1 beside the reply is left out, since it may mark half of them as bad."""
    for column in unused.named(names.IS_GOOD):
        if {as_flag(value) for value in unused.values[column]} == {True, False}:
            raise InputError(
                f"Does '{column}' mark replies as good or bad?",
                "It has two values, which may as well be classes. Bad replies would be learnt like good ones.",
                f"If not, set columns.is_good to nothing. If so, add --set columns.is_good={shlex.quote(column)}.",
            )


def _look_reversed(columns: TableColumns, prompt: str, reply: str) -> bool:
    asks_in_reply = columns.holds_questions(reply) and not columns.holds_questions(prompt)
    may_be_labels = columns.holds_words(prompt) and (columns.repeats(prompt) or columns.holds_sentences(reply))
    return asks_in_reply or (may_be_labels and columns.varies(reply))


def _likely_replies(columns: TableColumns, prompts: list[str]) -> list[str]:
    """Return the columns and nested fields whose names end as a reply's do, such as "rider_sentiment"."""
    free = columns.without(prompts)
    endings = names.LABEL | names.SCORE
    labels = [one for one in free.mentioning(endings) if names.is_among(names.words_of(one)[-1], endings)]
    references = free.named(names.REFERENCE) or free.nested_named(names.REFERENCE)
    return references or labels or free.nested_named(names.RESPONSE | names.LABEL)


def _guess_by_content(columns: TableColumns, prompts: list[str], responses: list[str]) -> tuple[list[str], list[str]]:
    """Fill in the role for which the names suggest no column, where the content points to one."""
    trainable = [column for column in columns.all if columns.is_trainable(column)]
    unnamed = [column for column in trainable if column not in (*prompts, *responses)]
    prompts = prompts or columns.nested_named(names.PROMPT | names.TEXT - names.METADATA)
    if not prompts:
        questions = [column for column in unnamed if columns.holds_questions(column)]
        sentences = [column for column in unnamed if columns.holds_sentences(column)]
        if not responses and len(unnamed) == 2 and len(questions) != 1 and len(sentences) != 1:
            return unnamed, unnamed
        prompts = next((found for found in (questions, sentences, unnamed) if len(found) == 1), sentences)
    if not responses:
        others = [column for column in trainable if [column] != prompts[:1]]
        sentences = [column for column in others if columns.holds_sentences(column)]
        labels = [column for column in others if columns.repeats(column) and columns.is_filled(column)]
        responses = next((found for found in (others, sentences) if len(found) == 1), labels)
    return prompts, responses


def _likely_inputs(columns: TableColumns, prompt: str, responses: list[str]) -> list[str]:
    """Return, in the table's order, the prompt's column and the others that its reply seems to depend on.

    Those are the options of a question, and the texts that differ from row to row and do not comment on the reply.
    """
    replies = {str(value).strip() for value in columns.values.get(responses[0], ())}

    def is_a_copy(column: str) -> bool:
        return columns.quotes(column, prompt) and (columns.varies(prompt) or columns.quotes(column, responses[0]))

    def is_input(column: str) -> bool:
        if column == responses[0] or not columns.is_filled(column) or holds_messages(columns.first_value(column)):
            return False
        if names.mentions(column, names.OPTIONS) or (len(column) == 1 and replies <= set(columns.all)):
            return columns.varies(column)
        if column in responses or names.mentions(column, names.RESPONSE | names.REMARKS | names.SYSTEM):
            return False
        is_text = columns.is_trainable(column) and columns.holds_sentences(column)
        if names.is_among(column, names.CONTEXT):
            return columns.is_trainable(column)
        return is_text and columns.varies(column) and not is_a_copy(column)

    if prompt not in columns.all or holds_messages(columns.first_value(prompt)):
        return [prompt]
    return [column for column in columns.all if column == prompt or is_input(column)]


def _question(columns: TableColumns, prompts: list[str], responses: list[str], doubt: str) -> ColumnChoiceError:
    pair = next(((prompt, reply) for prompt in prompts for reply in responses if prompt != reply), None)
    if pair:
        reply = pair[1]
        inputs = _likely_inputs(columns, pair[0], [reply, *responses])
        prompts = list(dict.fromkeys([",".join(inputs), *prompts]))
        cause = f"{doubt}The prompt could be {join_names(prompts, 'or')}, and the reply {join_names(responses, 'or')}."
        cause += _example(columns, inputs, reply)
        flags = f"as in --prompt-column {shlex.quote(prompts[0])} --response-column {shlex.quote(reply)}"
    else:
        cause = f"The columns are {join_names(columns.all)}, and no two of them are plainly a prompt and its reply."
        flags = "with --prompt-column and --response-column"
    next_step = f"Name them, {flags}. For plain text, use --text-column."
    if names.alternatives(responses):
        next_step += " For a pair of replies, also set columns.rejected, and columns.winner if a column picks one."
    return ColumnChoiceError(_TITLE, cause, next_step, columns.all, prompts, responses)


def _example(columns: TableColumns, inputs: list[str], reply: str) -> str:
    """Return a sentence that shows a row as the suggested columns would give it, with each cell cut short."""
    rows = (row for row in columns.rows if not any(is_blank(cell_at(row.cells, one)) for one in (*inputs, reply)))
    if (row := next(rows, None)) is None:
        return ""

    def shown(column: str) -> str:
        cell = cell_at(row.cells, column)
        with contextlib.suppress(RowError):
            cell = as_messages(cell)[-1]["content"] if holds_messages(cell) else as_text(cell)
        text = without_surrogates(" ".join(str(cell).split()))
        return text if len(text) <= _SHOWN_CHARACTERS else f"{text[: _SHOWN_CHARACTERS - 1]}…"

    prompt = fill(template_of(inputs), shown) if len(inputs) > 1 else shown(inputs[0])
    return f" With the first of each, row {row.number} gives “{prompt}” and learns “{shown(reply)}”."


def _media_error(column: str) -> InputError:
    return InputError(
        "The prompts are not text",
        f"'{column}' holds images, audio or video, or their files' paths, and only text can be trained on.",
        "Add a column with each file's text, such as a transcript, and name it with --prompt-column. If the names "
        f"themselves are to be learnt from, add --set {shlex.quote(f'prompt_template={{{column}}}')}.",
    )

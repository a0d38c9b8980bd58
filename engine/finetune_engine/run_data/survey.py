"""Takes a first look at data, with no model and no tokenizer, to say what job it is for and how large it is."""

from functools import cache
from typing import Any

from finetune_engine.contract.errors import ColumnChoiceError, InputError
from finetune_engine.contract.objectives import OBJECTIVES
from finetune_engine.contract.reports import DroppedRow, no_data, nothing_to_train_on
from finetune_engine.contract.spec import Spec
from finetune_engine.contract.tasks import TASKS, DataPreview, TaskInfo, free_task, job_for
from finetune_engine.data import names
from finetune_engine.data.batching import next_batch
from finetune_engine.data.cells import without_surrogates
from finetune_engine.data.formats.dataset_format import BAD_REPLY
from finetune_engine.data.formats.scan import Scan, ScanItem
from finetune_engine.data.records import BadRow, Conversation, Document
from finetune_engine.data.sources import open_source
from finetune_engine.data.tokens.examples import TEXT_WINDOW
from finetune_engine.tasks import guess_task, task_named
from finetune_engine.tasks.replies import Replies
from finetune_engine.util.units import ceil_div

_MAX_ROWS = 20_000
_MAX_CHARACTERS = 2**24
_CHARACTERS_PER_TOKEN = 4
_TEMPLATE_TOKENS = 8
"""A chat template adds about this many tokens to each message."""
_LONGEST_EXAMPLE = 2048
_SHOWN_CHARACTERS = 300
_LANGUAGE_SAMPLE = 300
_CLEAR_PROBABILITY = 0.5
_MIN_ENGLISH_SHARE = 0.85


def survey(spec: Spec) -> DataPreview:
    """Describe the spec's last source. Prompts that have no replies are taken to be for a reward."""
    if spec.data is None:
        raise no_data()
    own = spec.split_by_source()[-1]
    try:
        return _survey(own)
    except ColumnChoiceError as error:
        prompt_columns = sum(names.is_among(column, names.PROMPT) for column in error.columns)
        if error.responses or "objective" in spec.set_by_user or prompt_columns != 1:
            raise
    # Any reward that needs no reference will do.
    return _survey(own.replace({"objective": "grpo", "reward": "regex:."}))


def _survey(spec: Spec) -> DataPreview:
    source = open_source(
        str(spec.data), spec.data_config, spec.data_split, ["train"], preview=True, revision=spec.data_revision
    )
    scan = Scan(source, spec)
    items = (item for _, item in scan)
    rows = next_batch(items, _MAX_ROWS, _MAX_CHARACTERS, lambda item: sum(map(len, _texts(item))))
    usable = [item for item in rows if not isinstance(item, BadRow)]
    dropped = [DroppedRow(row=item.number, reason=item.reason) for item in rows if isinstance(item, BadRow)]
    share_read = scan.progress() or 1
    is_whole = next(items, None) is None
    dataset_format = scan.require_format()
    scan.require_sound_reading()
    if not usable:
        raise nothing_to_train_on(dropped)

    scale = 1 if is_whole else 1 / share_read
    lengths = [sum(map(_tokens, _texts(item))) for item in usable]
    replies = [_texts(item)[-1].strip() for item in usable]
    objective = _objective(spec, dataset_format.roles, dropped)
    prompts = [_texts(item)[-2:][0] for item in usable]
    column = dataset_format.roles.get("response", "")
    read = Replies(lambda: replies, lambda: replies, lambda: prompts, dataset_format.name == "text_label", column)
    task = _task(spec, objective, dataset_format.name, read)
    has_own_replies = task.has_replies and not OBJECTIVES[objective].samples_replies
    longest = spec.max_length or (_LONGEST_EXAMPLE if task.has_replies else TEXT_WINDOW)
    windows = sum(ceil_div(length, longest) for length in lengths)
    return DataPreview(
        job=job_for(objective, task.name).name,
        objective=objective,
        columns=scan.columns,
        roles=dataset_format.roles,
        examples=round(scale * (len(usable) if task.has_replies else windows)),
        is_whole=is_whole,
        tokens=round(scale * sum(lengths)),
        trained_tokens=round(scale * sum(map(_tokens, replies))),
        longest=min(max(lengths), longest),
        label_count=len(task_named(task.name).label_counts(read) or ()),
        first_prompt=_shown(prompts[0]),
        first_reply=_shown(replies[0]) if has_own_replies else "",
        is_english=not task.suits_encoders or _is_english(prompts),
    )


@cache
def _language_identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def _is_english(texts: list[str]) -> bool:
    """Return whether nearly all the texts are. A short one is easily mistaken, so only clear findings count."""
    sample = texts[:: ceil_div(len(texts), _LANGUAGE_SAMPLE)]
    findings = [_language_identifier().classify(without_surrogates(text[:_SHOWN_CHARACTERS])) for text in sample]
    clear = [language for language, probability in findings if probability > _CLEAR_PROBABILITY]
    return clear.count("en") >= _MIN_ENGLISH_SHARE * len(clear)


def _objective(spec: Spec, roles: dict[str, str], dropped: list[DroppedRow]) -> str:
    if not spec.objective_info.imitates_replies or "objective" in spec.set_by_user or spec.task:
        return spec.objective
    if "rejected" in roles:
        return "dpo"
    return "kto" if any(row.reason.startswith(BAD_REPLY) for row in dropped) else "sft"


def _task(spec: Spec, objective: str, format_name: str, replies: Replies) -> TaskInfo:
    is_text = format_name == "text"
    if spec.task and spec.task_info.has_replies == is_text:
        cause = f"It holds {'plain text' if is_text else 'prompts with replies'}."
        raise InputError("The data does not suit that job", cause, "Choose another job, or other columns.")
    if is_text or not OBJECTIVES[objective].imitates_replies:
        return TASKS[free_task(is_text)]
    if spec.task:
        return spec.task_info
    return TASKS[guess_task(replies)]


def _texts(item: ScanItem) -> list[str]:
    if isinstance(item, Conversation):
        return [message["content"] for message in item.messages]
    return [item.text] if isinstance(item, Document) else []


def _tokens(text: str) -> int:
    return _TEMPLATE_TOKENS + len(text) // _CHARACTERS_PER_TOKEN


def _shown(text: str) -> str:
    return without_surrogates(" ".join(text[:_SHOWN_CHARACTERS].split()))

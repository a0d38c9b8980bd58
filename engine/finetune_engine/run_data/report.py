"""Builds the report of what would be trained on, for `inspect`, the wizard and the planner."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.example import Example, shared_tokens
from finetune_engine.contract.objectives import OBJECTIVES
from finetune_engine.contract.reports import (
    IGNORE_INDEX,
    DataReport,
    LengthBin,
    ShownExample,
    ShownSequence,
    SourceReport,
    Span,
)
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.sizes import PREFIX_SHARING_BATCH
from finetune_engine.contract.spec import Spec
from finetune_engine.contract.tasks import TASKS
from finetune_engine.data.formats.dataset_format import BAD_REPLY
from finetune_engine.data.records import BadRow, Conversation, warning_with_rows
from finetune_engine.data.rendering.plain import needs_a_language_model
from finetune_engine.data.rendering.render import Renderer
from finetune_engine.data.shuffle import shuffled
from finetune_engine.data.tokens.examples import Examples
from finetune_engine.data.tokens.prepare import PreparedSource
from finetune_engine.data.tokens.store import scans_of
from finetune_engine.run_data.held_out import saved_task_facts
from finetune_engine.run_data.split import weighted
from finetune_engine.tasks import doubts_about_guess, recognise_task, task_named
from finetune_engine.tasks.label_checks import count_labels
from finetune_engine.tasks.replies import Replies, reasoning_share
from finetune_engine.util.units import ceil_div

_BINS = 10
_SAMPLED_STEPS = 8


def describe(prepared: PreparedSource, show: int, eval_data: PreparedSource | None = None) -> DataReport:
    """Return the report on the prepared data, with the first `show` examples of each source in full."""
    _require_sound_readings(prepared)
    spec, renderer, examples = prepared.spec, prepared.renderer, prepared.examples
    summary = examples.store.summary
    duplicates = _duplicate_rows(examples)
    earlier = saved_task_facts(RunFolder.at(spec.parent).held_out_dir) if spec.parent else None
    replies = Replies.of(examples, renderer)
    task = recognise_task(examples, replies, spec.requested_task, earlier)
    if renderer.keeps_every_length and not TASKS[task].suits_encoders and len(examples):
        raise needs_a_language_model(TASKS[task].reason.rstrip("."))
    counts = task_named(task).label_counts(replies)
    labels = None if counts is None else count_labels(counts)
    origins = [source.origin for source in (*prepared.sources, *(eval_data.sources if eval_data else ()))]
    hub_notices = dict.fromkeys(notice for origin in origins if origin for notice in origin.notices)
    warnings = [*hub_notices, *_warnings(prepared, duplicates)]
    has_text = any(source.format == "text" for source in summary.sources)
    if not (spec.requested_task or has_text or (earlier and earlier.labels)):
        warnings += doubts_about_guess(replies)
    if summary.complete:
        warnings += task_named(task).warnings(examples, replies, earlier)
    may_think = TASKS[task].has_replies and renderer.can_switch_thinking_on
    # The sizes are those of an epoch, which the planner works from.
    mixed = weighted(examples, spec.data_weights, spec.seed)
    sources = list(_source_reports(prepared, mixed))
    return DataReport(
        format=summary.format,
        task=task,
        objective=spec.objective,
        suggested_objective=_suggested_objective(prepared),
        labels=labels,
        base_chats=renderer.base_chats(summary.end_ids),
        needs_thinking=may_think and reasoning_share(examples, renderer) > 0,
        complete=summary.complete,
        columns=sources[0].columns,
        roles=summary.roles,
        encoding=sources[0].encoding if len(sources) == 1 else None,
        sources=sources,
        revisions=_revisions(prepared, eval_data),
        rows_read=sum(source.rows_read for source in sources),
        rows_used=sum(source.rows_used for source in sources),
        dropped=prepared.dropped(),
        duplicates=len(duplicates),
        warnings=warnings,
        example_count=len(mixed),
        rejected_count=np.count_nonzero(mixed.of_sequences("rejected_length")),
        unit=renderer.unit,
        tokens=int(mixed.total_lengths.sum()),
        trained_tokens=int((mixed.index["trained"] + mixed.of_sequences("rejected_trained")).sum()),
        longest_reply=int(examples.index["trained"].max(initial=0)),
        shared_fraction=_shared_fraction(mixed, spec),
        longest=int(np.maximum(examples.lengths, examples.of_sequences("rejected_length")).max(initial=0)),
        length_deviation=float(mixed.lengths.std()) if len(mixed) else 0,
        max_length=prepared.max_length,
        histogram=_histogram(examples, prepared.max_length),
        examples=list(_shown_examples(prepared, renderer, show)),
    )


def _require_sound_readings(prepared: PreparedSource) -> None:
    sources = prepared.examples.store.summary.sources
    for number, (scan, source) in enumerate(zip(scans_of(prepared.sources, prepared.spec), sources, strict=True), 1):
        try:
            if source.roles:  # A document has no columns to mistake.
                scan.require_sound_reading()
        except InputError as error:
            if len(sources) > 1:
                error.name_source(prepared.spec.source_names[number - 1], number)
            raise


def _revisions(prepared: PreparedSource, eval_data: PreparedSource | None) -> dict[str, str]:
    commits = prepared.commits
    by_key = {
        "data_revision" if len(commits) == 1 else f"sources.{number}.data_revision": commit
        for number, commit in enumerate(commits, 1)
    }
    by_key["eval_revision"] = eval_data.commits[0] if eval_data else None
    return {key: commit for key, commit in by_key.items() if commit}


def _suggested_objective(prepared: PreparedSource) -> str | None:
    summary = prepared.examples.store.summary
    if not prepared.spec.objective_info.imitates_replies:
        return None
    if all("rejected" in source.roles for source in summary.sources):
        return "dpo"
    are_judged = all(not source.roles.keys().isdisjoint(("rejected", "is_good")) for source in summary.sources)
    has_bad_replies = any(reason.startswith(BAD_REPLY) for *_, reason in summary.dropped)
    return "kto" if are_judged and has_bad_replies and len(prepared.examples) else None


def _warnings(prepared: PreparedSource, duplicates: NDArray[np.int64]) -> Iterator[str]:
    summary = prepared.examples.store.summary
    for name, source in zip(prepared.spec.source_names, summary.sources, strict=True):
        yield from (f"{name}: {warning}" if len(summary.sources) > 1 else warning for warning in source.warnings)
    if summary.format == "text":
        yield (
            "Training on documents teaches a model to continue text like them, and not to answer questions about them. "
            "For answers, add a source of questions and answers."
        )
    if (suggested := _suggested_objective(prepared)) and OBJECTIVES[suggested].accepts_labels:
        yield f"The replies that are marked as bad are not used. To learn from them too, set objective={suggested}."
    for name in prepared.renderer.unused_template_kwargs():
        yield f"The model's chat template has no variable '{name}', so template_kwargs.{name} changes nothing."
    shortened = _shortened_rows(prepared.examples)
    for warning, rows in (
        ("Exact repeats of an earlier row are kept, and count that much more", duplicates),
        (f"Conversations over max_length {prepared.max_length:,} keep only their leading exchanges", shortened),
    ):
        if len(rows):
            yield warning_with_rows(warning, len(rows), [int(row) for row in rows[:5]])


def _source_reports(prepared: PreparedSource, mixed: Examples) -> Iterator[SourceReport]:
    sources = prepared.examples.store.summary.sources
    first_tables = [source.first_table for source in sources]
    dropped = Counter(bisect.bisect(first_tables, table) - 1 for table, _, _ in prepared.dropped_by_table())
    for index, (name, source) in enumerate(zip(prepared.spec.source_names, sources, strict=True)):
        yield SourceReport(
            name=name,
            **source.model_dump(exclude={"first_table", "warnings"}),
            rows_used=source.rows_read - dropped[index],
            example_count=int(np.count_nonzero(prepared.examples.of_sequences("source") == index)),
            weighted_count=int(np.count_nonzero(mixed.of_sequences("source") == index)),
        )


def _shared_fraction(examples: Examples, spec: Spec) -> float:
    """Estimate the fraction of tokens that prefix sharing saves, from a few sampled steps."""
    whole_steps = max(1, min(_SAMPLED_STEPS, len(examples) // PREFIX_SHARING_BATCH))
    drawn = shuffled(np.arange(len(examples)), spec.seed, 0)[: whole_steps * PREFIX_SHARING_BATCH]
    batches = (drawn[start : start + PREFIX_SHARING_BATCH] for start in range(0, len(drawn), PREFIX_SHARING_BATCH))
    steps = [[one.input_ids for one in examples.judged(batch).sequences] for batch in batches]
    return sum(map(shared_tokens, steps)) / max(1, int(examples.total_lengths[drawn].sum()))


def _duplicate_rows(examples: Examples) -> NDArray[np.int64]:
    """Return the numbers of the rows that exactly repeat an earlier one."""
    sequences = examples.store.sequences
    starts_row = sequences["first_reply"] == 0
    _, firsts = np.unique(sequences["row_hash"][starts_row], return_index=True)
    return np.delete(sequences["row"][starts_row], firsts)


def _shortened_rows(examples: Examples) -> NDArray[np.int64]:
    """Return the numbers of the rows that lost some of their replies to `max_length`, but not all."""
    sequences = examples.store.sequences
    keys = examples.store.row_keys()
    kept_lengths = np.zeros(len(sequences), np.int64)
    kept_lengths[examples.index["sequence"]] = examples.lengths
    cut_short = (kept_lengths < sequences["length"]) & np.isin(keys, keys[kept_lengths > 0]) & ~sequences["is_text"]
    return np.asarray(sequences["row"][cut_short][np.unique(keys[cut_short], return_index=True)[1]])


def _histogram(examples: Examples, max_length: int) -> list[LengthBin]:
    """Return equal bins up to `max_length`, and one more for everything past it. Plain text counts its windows."""
    sequences = examples.store.sequences
    windows = examples.lengths[examples.of_sequences("is_text")]
    lengths = np.concatenate([windows, examples.store.longer_lengths()[~sequences["is_text"]]])
    edges = sorted({ceil_div(max_length * step, _BINS) for step in range(1, _BINS + 1)})
    if (longest := int(lengths.max(initial=0))) > max_length:
        edges.append(longest)
    counts = np.bincount(np.searchsorted(edges, lengths), minlength=len(edges))
    return [LengthBin(up_to=edge, count=count) for edge, count in zip(edges, counts.tolist(), strict=True)]


def _shown_examples(prepared: PreparedSource, renderer: Renderer, show: int) -> Iterator[ShownExample]:
    """Yield the first examples. Their tokens come from the store, as in training; only messages are read again."""
    sources = prepared.examples.of_sequences("source")
    is_shown = np.arange(len(sources)) - np.searchsorted(sources, sources) < show
    examples = prepared.examples.select(is_shown)
    names = prepared.spec.source_names
    for index, conversation in enumerate(prepared.conversations(examples)):
        example = examples.example(index)
        messages = conversation.messages if conversation else None
        reward_input = conversation.reward_input if conversation else None
        if reward_input and messages:  # GRPO writes its own replies.
            example = example.select(example.labels == IGNORE_INDEX)
            messages = messages[:-1]
        rejected = examples.rejected_example(index) or _rendered_rejected(conversation, renderer)
        is_labelled = prepared.spec.objective_info.accepts_labels and not rejected
        yield ShownExample(
            row=int(examples.store.sequences["row"][examples.index["sequence"][index]]),
            source=names[sources[is_shown][index]] if len(names) > 1 else None,
            messages=messages,
            text=None if conversation else renderer.decode(example.input_ids.tolist(), skip_special=True),
            **dict(_shown_sequence(example, renderer)),
            rejected=_shown_sequence(rejected, renderer) if rejected else None,
            is_good=conversation.is_good if conversation and is_labelled else None,
            reference=reward_input.reference if reward_input else None,
        )


def _rendered_rejected(conversation: Conversation | None, renderer: Renderer) -> Example | None:
    """Return a pair's second sequence, which SFT does not store."""
    if not (conversation and conversation.rejected):
        return None
    (tokens,) = renderer.render_rejected([conversation])
    return None if isinstance(tokens, BadRow) else Example.of_mask(tokens.ids, tokens.trained)


def _shown_sequence(example: Example, renderer: Renderer) -> ShownSequence:
    spans = list(_spans(example, renderer))
    return ShownSequence(input_ids=example.input_ids.tolist(), labels=example.labels.tolist(), spans=spans)


def _spans(example: Example, renderer: Renderer) -> Iterator[Span]:
    """Yield an example's text as alternating trained and untrained spans."""
    ids = example.input_ids.tolist()
    start = 0
    for trained, run in itertools.groupby((example.labels != IGNORE_INDEX).tolist()):
        end = start + len(list(run))
        # Decoded with the token before it, since some tokenizers drop a first word's space.
        previous = max(0, start - 1)
        before = renderer.decode(ids[previous:start])
        joined = renderer.decode(ids[previous:end])
        text = joined.removeprefix(before) if joined.startswith(before) else renderer.decode(ids[start:end])
        yield Span(text=text, trained=trained)
        start = end

"""Prepares a spec's data: it gets the sources' tokens, and cuts them into examples."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from finetune_engine.contract.errors import FinetuneError, InputError, summarise
from finetune_engine.contract.reports import IGNORE_INDEX, DroppedRow, no_data, nothing_to_train_on
from finetune_engine.contract.spec import Spec
from finetune_engine.data.formats.scan import Scan
from finetune_engine.data.formats.trained_columns import Roles, as_trained
from finetune_engine.data.records import Conversation
from finetune_engine.data.rendering.render import Renderer
from finetune_engine.data.sources import Source, open_source
from finetune_engine.data.tokens.cache import cached_store
from finetune_engine.data.tokens.examples import Examples, choose_max_length, cut_to_length
from finetune_engine.data.tokens.store import preview_store, reply_ends, scans_of
from finetune_engine.util.locations import cache_dir
from finetune_engine.util.progress import Progress


@dataclass(frozen=True)
class PreparedSource:
    """Tokenised data has all of its examples, before any sampling or split."""

    sources: Sequence[Source]
    spec: Spec
    renderer: Renderer
    examples: Examples
    max_length: int

    @classmethod
    def from_sources(
        cls,
        sources: Sequence[Source],
        spec: Spec,
        renderer: Renderer,
        model_limit: int | None,
        progress: Progress,
        preview: bool,
    ) -> Self:
        try:
            if preview:
                store = preview_store(sources, spec, renderer, progress)
            else:
                store = cached_store(sources, spec, renderer, progress)
        except OSError as error:
            raise FinetuneError(
                "Cannot write the token cache",
                summarise(error),
                f"Free some space in {cache_dir()}, or set FINETUNE_HOME to a folder on a larger disk.",
            ) from None
        if renderer.embedding_rows and (highest_id := store.summary.highest_id) >= renderer.embedding_rows:
            raise InputError(
                "The model has no embedding for a token in the data",
                f"{renderer.decode([highest_id])!r} is token {highest_id:,} of its tokenizer, and the model has "
                f"embeddings for {renderer.embedding_rows:,}.",
                "Remove it from the data, or save the model again after `resize_token_embeddings(len(tokenizer))`.",
            )
        longest = int(store.longer_lengths().max(initial=2))
        max_length = longest if renderer.keeps_every_length else choose_max_length(store, spec, model_limit)
        return cls(sources, spec, renderer, cut_to_length(store, max_length), max_length)

    @property
    def commits(self) -> list[str | None]:
        """The Hub commit of each source, which is None for a local one."""
        return [source.origin.commit if source.origin else None for source in self.sources]

    def dropped(self) -> list[DroppedRow]:
        """Return the rows that gave no example, in file order."""
        names = self.examples.store.summary.table_names
        return [
            DroppedRow(row=row, reason=reason, file=names[table] if len(names) > 1 else None)
            for table, row, reason in self.dropped_by_table()
        ]

    def dropped_by_table(self) -> list[tuple[int, int, str]]:
        """Return each dropped row's table index, row number and reason."""
        store = self.examples.store
        row_keys = store.row_keys()
        starts_row = store.sequences["first_reply"] == 0
        has_example = np.isin(row_keys, row_keys[self.examples.index["sequence"]])
        too_long = f"does not fit max_length {self.max_length:,}"
        rows = list(store.summary.dropped)
        for sequence in store.sequences[starts_row & ~has_example]:
            part = "with each of its replies" if sequence["rejected_length"] else "up to the end of its first reply"
            rows.append((int(sequence["table"]), int(sequence["row"]), f"{too_long} {part}"))
        return sorted(rows)

    def conversations(self, examples: Examples) -> Iterator[Conversation | None]:
        """Read the sources again, and yield each example's conversation up to its last reply. Plain text has none."""
        store = examples.store
        scans = list(map(iter, scans_of(self.sources, self.spec)))
        table_and_row = None
        item = None
        for index, sequence in enumerate(store.sequences[examples.index["sequence"]]):
            if sequence["is_text"]:
                yield None
                continue
            while table_and_row != (sequence["table"], sequence["row"]):
                table, item = next(scans[sequence["source"]])
                table_and_row = (store.summary.sources[sequence["source"]].first_table + table, item.number)
            assert isinstance(item, Conversation)
            conversation = self.renderer.reshape(item)
            labels = examples.example(index).labels
            last_reply = sequence["first_reply"] + len(reply_ends(labels != IGNORE_INDEX)) - 1
            messages = conversation.messages[: conversation.trained_replies()[last_reply] + 1]
            # The round trip replaces whatever JSON cannot hold.
            written = json.dumps([messages, conversation.tools], default=str, ensure_ascii=False)
            messages, tools = json.loads(written.encode(errors="replace"))
            yield replace(item, messages=messages, tools=tools)

    def require_examples(self) -> None:
        if not len(self.examples):
            raise nothing_to_train_on(self.dropped())

    def require_both_judgements(self) -> None:
        """Raise an error if KTO's replies are all good or all bad."""
        examples = self.examples
        if not self.spec.objective_info.accepts_labels or examples.of_sequences("rejected_length").any():
            return
        if examples.store.summary.complete and len(judgements := np.unique(examples.of_sequences("is_good"))) == 1:
            cause = f"Every reply is marked as {'good' if judgements[0] else 'bad'}."
            raise InputError("KTO needs good and bad replies", cause, "Add the other kind, or use objective=sft.")


@dataclass(frozen=True)
class RunData:
    """A run trains on one part of these examples, and is evaluated on the other."""

    source: PreparedSource
    train: Examples
    held_out: Examples
    held_out_source: PreparedSource
    task: str
    notices: list[str]

    @cached_property
    def fingerprint(self) -> str:
        """Return the hash of the training examples. A resume compares it with the checkpoint's."""
        return self.train.fingerprint()


def prepare(
    spec: Spec, renderer: Renderer, model_limit: int | None, progress: Progress, *, preview: bool = False
) -> PreparedSource:
    """Prepare `spec.data`. A preview covers only the rows that can be tokenised in a fraction of a second."""
    if spec.data is None:
        raise no_data()
    progress("Reading the data", None)
    sources = [
        open_source(str(own.data), own.data_config, own.data_split, ["train"], preview, own.data_revision)
        for own in spec.split_by_source()
    ]
    prepared = PreparedSource.from_sources(sources, spec, renderer, model_limit, progress, preview)
    prepared.require_both_judgements()
    return prepared


def prepare_eval_data(
    spec: Spec, renderer: Renderer, max_length: int, progress: Progress, trained_roles: Roles | None = None
) -> PreparedSource:
    """Prepare `spec.eval_data`, with the training data's columns and cut to its `max_length`."""
    assert spec.eval_data is not None
    is_training_source = spec.eval_data == spec.data
    config, encoding = (spec.data_config, spec.encoding) if is_training_source else (None, None)
    revision = spec.eval_revision or (spec.data_revision if is_training_source else None)
    source = open_source(
        spec.eval_data, config, spec.eval_split, ["validation", "test"], preview=False, revision=revision
    )
    eval_spec = spec.with_only(spec.eval_data).replace(
        {"data_config": config, "encoding": encoding, "max_length": max_length}
    )
    if trained_roles:
        eval_spec = as_trained(eval_spec, Scan(source, eval_spec).first_columns(), trained_roles)
    prepared = PreparedSource.from_sources([source], eval_spec, renderer, None, progress, preview=False)
    prepared.require_examples()
    return prepared

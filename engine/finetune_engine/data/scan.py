"""A scan is one pass over a source. It gives each row as a conversation, a document, or a reason to drop it."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.objectives import PREFERENCE_OBJECTIVES
from finetune_engine.contract.spec import Columns, Spec
from finetune_engine.data import objective_rows
from finetune_engine.data.columns import MissingColumnError
from finetune_engine.data.formats import DatasetFormat
from finetune_engine.data.names import is_known, normalise
from finetune_engine.data.publishers import find_reader
from finetune_engine.data.recognition import recognise
from finetune_engine.data.records import BadRow, Conversation, Document, Row, RowError, Table
from finetune_engine.data.sources import Source
from finetune_engine.data.sources.plain import split_document
from finetune_engine.data.sources.reading import ReadContext

ScanItem = Conversation | Document | BadRow

_SAMPLE_ROWS = 200
_MAX_WHOLE_DOCUMENT_CHARS = 2**20


class Scan:
    """A scan yields `(table index, item)`. Its `format` and `columns` are known once the first item has been read."""

    def __init__(self, source: Source, spec: Spec, shares_columns: bool = False) -> None:
        """`shares_columns` says that the named columns are meant for any of several sources, so they may be absent."""
        self._source = source
        self._spec = spec
        self._shares_columns = shares_columns
        self._context = ReadContext(spec.data_config, spec.columns.header, spec.encoding)
        self.warnings = self._context.warnings
        self.table_names: list[str] = []
        self.format: DatasetFormat | None = None
        self.columns: list[str] = []
        self.missing_column: MissingColumnError | None = None
        """The error that `shares_columns` has excused, if any."""

    @property
    def keeps_rejected(self) -> bool:
        """Whether the objective trains on the rejected replies of pairs."""
        return self._spec.objective in PREFERENCE_OBJECTIVES

    @property
    def encoding(self) -> str | None:
        """The encodings of the text files that have been read, or None if there were none."""
        return ", ".join(dict.fromkeys(self._context.encodings.values())) or None

    def progress(self) -> float | None:
        """Return the fraction of the source that has been read, or None if that is unknown."""
        within_table = self._context.progress()
        table_count = self._source.table_count
        if within_table is None and table_count == 1:
            return None
        return (len(self.table_names) - 1 + (within_table or 0)) / table_count

    def __iter__(self) -> Iterator[tuple[int, ScanItem]]:
        for index, table in enumerate(self._source.tables(self._context)):
            self.table_names.append(table.name)
            for item in self._items(table):
                yield index, item

    def _items(self, table: Table) -> Iterator[ScanItem]:
        sample = list(itertools.islice(table.rows, 1 if table.is_document else _SAMPLE_ROWS + 1))
        if not sample:
            self.warnings.add(f"{table.name} holds no rows.")
        elif table.is_document:
            self._record_format(DatasetFormat("text", {}), table)
            yield from cast(Iterator[ScanItem], itertools.chain(sample, table.rows))
        else:
            yield from self._convert(table, cast(list[Row | BadRow], sample))

    def _convert(self, table: Table, sample: list[Row | BadRow]) -> Iterator[ScanItem]:
        rows: Iterator[Row | BadRow] = itertools.chain(sample, cast(Iterator[Row | BadRow], table.rows))
        if reader := find_reader([row for row in sample if isinstance(row, Row)]):
            rows = reader.rows(rows)
            sample = list(itertools.islice(rows, _SAMPLE_ROWS + 1))
            rows = itertools.chain(sample, rows)
        dataset_format, columns = self._recognise(table, sample)
        if reader and dataset_format.name != "text" and reader.name != "text":
            dataset_format = replace(dataset_format, name=reader.name)
        self._record_format(dataset_format, table)
        sampled_columns = set(map(normalise, columns))
        for row in rows:
            if isinstance(row, BadRow):
                yield row
                continue
            if late_column := next(
                (key for key in row.cells if normalise(key) not in sampled_columns and is_known(key)), None
            ):
                self.warnings.add_for_row(
                    f"'{late_column[:40]}' is not used, since none of the first {_SAMPLE_ROWS} rows has it", row.number
                )
            try:
                item = objective_rows.convert(dataset_format, row, self._spec, self.warnings)
            except RowError as error:
                yield BadRow(row.number, str(error))
                continue
            if isinstance(item, Document) and len(item.text) > _MAX_WHOLE_DOCUMENT_CHARS:
                yield from split_document(item.text, item.number)
            else:
                yield item

    def _recognise(self, table: Table, sample: list[Row | BadRow]) -> tuple[DatasetFormat, list[str]]:
        rows = [row for row in sample if isinstance(row, Row)]
        if not rows:
            bad_rows = [f"Row {row.number} {row.reason}" for row in sample if isinstance(row, BadRow)]
            cause = f"{bad_rows[0]}, and the rows after it are no better." if bad_rows else "Its records hold none."
            raise InputError(f"No readable rows in {table.name}", cause, "Check that its name matches its format.")
        objective = self._spec.objective
        try:
            dataset_format, columns = recognise(rows, self._spec.columns, table.headerless, self.warnings, objective)
        except MissingColumnError as error:
            if not self._shares_columns:
                raise
            self.missing_column = error
            dataset_format, columns = recognise(rows, Columns(), table.headerless, self.warnings, objective)
        self.columns = self.columns or columns
        return dataset_format, columns

    def _record_format(self, dataset_format: DatasetFormat, table: Table) -> None:
        """Take the first table's format as the source's, and check that each later table agrees with it."""
        objective_rows.check_format(dataset_format, self._spec)
        if self.format is None:
            self.format = dataset_format
            if dataset_format.name == "text" and self._spec.system_prompt:
                self.warnings.add("Plain text has no place for a system prompt, so it is not used.")
        elif (dataset_format.name == "text") != (self.format.name == "text"):
            raise InputError(
                "The folder mixes plain text and conversations",
                f"{table.name} is {dataset_format.name}, and the files before it are {self.format.name}.",
                "Give each kind with a --data of its own.",
            )

"""A scan is one pass over a source. It gives each row as a conversation, a document, or a reason to drop it."""

import itertools
from collections.abc import Iterator

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.spec import Spec
from finetune_engine.data.formats import DatasetFormat, recognise
from finetune_engine.data.names import is_known, normalise
from finetune_engine.data.records import BadRow, Conversation, Document, Row, RowError, Table
from finetune_engine.data.sources import Source
from finetune_engine.data.sources.reading import ReadContext

ScanItem = Conversation | Document | BadRow

_SAMPLE_ROWS = 200


class Scan:
    """A scan yields `(table index, item)`. Its `format` and `columns` are known once the first item has been read."""

    def __init__(self, source: Source, spec: Spec, preview: bool = False) -> None:
        self._source = source
        self._spec = spec
        self._context = ReadContext(spec.data_config, spec.columns.header, preview)
        self.warnings = self._context.warnings
        self.table_names: list[str] = []
        self.format: DatasetFormat | None = None
        self.columns: list[str] = []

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
        sample = list(itertools.islice(table.rows, 1))
        if not sample:
            self.warnings.add(f"{table.name} holds no rows.")
            return
        dataset_format = DatasetFormat("text", {})
        columns: list[str] = []
        if not isinstance(sample[0], Document):
            sample += itertools.islice(table.rows, _SAMPLE_ROWS)
            dataset_format, columns = self._recognise(table, sample)
        self._record_format(dataset_format, table)
        sampled_columns = set(map(normalise, columns))
        for row in itertools.chain(sample, table.rows):
            if not isinstance(row, Row):
                yield row
                continue
            if late_column := next(
                (key for key in row.cells if normalise(key) not in sampled_columns and is_known(key)), None
            ):
                self.warnings.add_for_row(
                    f"'{late_column[:40]}' is not used, since none of the first {_SAMPLE_ROWS} rows has it", row.number
                )
            try:
                yield dataset_format.convert(row, self._spec.system_prompt, self.warnings)
            except RowError as error:
                yield BadRow(row.number, str(error))

    def _recognise(self, table: Table, sample: list[Row | BadRow | Document]) -> tuple[DatasetFormat, list[str]]:
        rows = [row for row in sample if isinstance(row, Row)]
        if not rows:
            assert isinstance(sample[0], BadRow)
            cause = f"Row {sample[0].number} {sample[0].reason}, and the rows after it are no better."
            raise InputError(f"No readable rows in {table.name}", cause, "Check that its name matches its format.")
        dataset_format, columns = recognise(rows, self._spec.columns, table.headerless, self.warnings)
        self.columns = self.columns or columns
        return dataset_format, columns

    def _record_format(self, dataset_format: DatasetFormat, table: Table) -> None:
        """Take the first table's format as the source's, and check that each later table agrees with it."""
        if self.format is None:
            self.format = dataset_format
            if dataset_format.name == "text" and self._spec.system_prompt:
                self.warnings.add("Plain text has no place for a system prompt, so it is not used.")
        elif (dataset_format.name == "text") != (self.format.name == "text"):
            raise InputError(
                "The folder mixes plain text and conversations",
                f"{table.name} is {dataset_format.name}, and the files before it are {self.format.name}.",
                "Train on one kind at a time.",
            )

"""Reads Parquet files, `save_to_disk` folders and whatever else `datasets` has loaded.

pyarrow and datasets are slow to import, so each function imports them only when it is called.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from finetune_engine.contract.errors import InputError
from finetune_engine.data.names import RESPONSE, is_among
from finetune_engine.data.records import Row, Table
from finetune_engine.data.sources.limits import check_expansion, check_record
from finetune_engine.data.sources.reading import ReadContext, explaining_damage

if TYPE_CHECKING:
    import datasets
    import pyarrow.parquet

_BATCH_ROWS = 16
"""A value that is stored once is unpacked for each row that has it, so a batch may be far larger than the file."""


def read_parquet(path: Path, context: ReadContext) -> Table:
    import pyarrow.parquet

    context.layout.is_parquet = True

    def rows() -> Iterator[Row]:
        with context.open_binary(path) as binary, explaining_damage(path):
            file = pyarrow.parquet.ParquetFile(binary, buffer_size=2**20, pre_buffer=False)
            check_expansion(path.name, path.stat().st_size, _unpacked_bytes(file.metadata))
            described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
            records = (record for batch in batches for record in batch.to_pylist())
            features = described.get("info", {}).get("features", {})
            yield from _numbered_rows(path.name, records, features, None, context)

    return Table(path.name, rows())


def _unpacked_bytes(metadata: "pyarrow.parquet.FileMetaData") -> int:
    """Return the least that a Parquet file unpacks to. A run of equal values is stored as one, so each counts too."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(index) for group in groups for index in range(group.num_columns))
    return sum(max(chunk.total_uncompressed_size, 4 * chunk.num_values) for chunk in chunks)


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or all(
        (folder / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def open_saved_dataset(folder: Path, split: str | None, preferred: Sequence[str]) -> "datasets.Dataset":
    import datasets

    with explaining_damage(folder):
        saved = datasets.load_from_disk(str(folder))
    return saved[choose_split(folder.name, list(saved), split, preferred)] if isinstance(saved, dict) else saved


def dataset_table(name: str, dataset: "datasets.Dataset | datasets.IterableDataset", context: ReadContext) -> Table:
    features = dataset.features.to_dict() if dataset.features else {}
    return Table(name, _numbered_rows(name, dataset, features, getattr(dataset, "num_rows", None), context))


def choose_split(source: str, available: list[str], asked: str | None, preferred: Sequence[str]) -> str:
    """Return the split that was asked for, or else the first preferred one, or else the only one."""
    candidates = [asked] if asked else list(preferred)
    if not asked and len(available) == 1:
        candidates += available
    for split in candidates:
        if split in available:
            return split
    raise InputError(
        "No such split" if asked else "Which split?",
        f"{source} has the splits {', '.join(available)}.",
        "Set data_split (for held-out data, eval_split) to one of them.",
    )


def _numbered_rows(
    name: str,
    records: Iterable[dict[str, object]],
    features: dict[str, object],
    total: int | None,
    context: ReadContext,
) -> Iterator[Row]:
    """Yield rows with class numbers replaced by their names, which are what a model should learn to say."""
    # A list of classes, such as a sentence's tags, is a Sequence or a List of one, or in old files a list of one.
    inner = {
        column: one[0] if isinstance(one, list) else isinstance(one, dict) and one.get("feature")
        for column, one in features.items()
    }
    classes = _class_names(features) | _class_names(inner)
    for number, record in enumerate(records, 1):
        check_record(record, name, number)
        context.fraction = number / total if total else None
        # A reply that is an object keeps its nulls, which are as likely to be answers as to be padding.
        cells = {
            column: value if isinstance(value, dict) and is_among(column, RESPONSE) else _without_nulls(value)
            for column, value in record.items()
        }
        for column, names in classes.items():
            value = record[column]
            cells[column] = list(map(names.get, value)) if isinstance(value, list) else names.get(value)
        yield Row(number, cells)


def _class_names(features: dict[str, object]) -> dict[str, dict[object, str]]:
    return {
        column: dict(enumerate(feature["names"]))
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def _without_nulls(value: object) -> object:
    """Undo Arrow's padding: it gives every object in a column the keys of all the others, filled with nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value

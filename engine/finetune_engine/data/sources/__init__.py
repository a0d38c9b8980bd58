"""A source is where examples come from: a file, a folder of files, a saved dataset or a dataset on the Hub."""

import difflib
import os.path
import pkgutil
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

import xxhash

from finetune_engine.contract.errors import InputError
from finetune_engine.data.records import BadRow, Document, HubOrigin, Row, Table
from finetune_engine.data.sources import arrow
from finetune_engine.data.sources.delimited import read_delimited
from finetune_engine.data.sources.json_files import read_json
from finetune_engine.data.sources.plain import read_plain, read_text_or_table
from finetune_engine.data.sources.reading import Layout, ReadContext, Reader, data_suffix, explaining_damage
from finetune_engine.data.sources.tagged import read_conll, tagged_reader
from finetune_engine.util.file_names import SPLIT_WORDS, is_documentation, split_of
from finetune_engine.util.locations import expand_home

if TYPE_CHECKING:
    import datasets


def _read_by_content(path: Path, context: ReadContext) -> Table:
    """Read a file whose suffix does not say its format, judging by how it starts."""
    with context.open_binary(path) as file:
        head = file.read(2**15)
    if head.startswith(b"PAR1"):
        return arrow.read_parquet(path, context)
    head = head.lstrip(b"\xef\xbb\xbf \t\r\n")
    if head.startswith((b"{", b"[")):
        return read_json(path, context)
    if reader := tagged_reader(head.decode("ascii", "replace").splitlines(keepends=True)):  # Tags are ASCII.
        return reader(path, context)
    raise InputError(
        f"Cannot tell what kind of file {path.name} is",
        "Its name does not end in .csv, .tsv, .json, .jsonl, .parquet, .xlsx, .txt, .md, .html, .docx or .pdf.",
        "Rename it, or save it in one of those formats.",
    )


def _imported_on_use(name: str) -> Reader:
    """Return the reader "module:function", whose libraries are slow to import and may not be needed."""
    return lambda path, context: pkgutil.resolve_name(f"{__name__}.{name}")(path, context)


_DOCUMENT_READERS: dict[str, Reader] = {
    **dict.fromkeys((".txt", ".text"), read_text_or_table),
    **dict.fromkeys((".md", ".markdown"), read_plain),
    **dict.fromkeys((".html", ".htm"), _imported_on_use("markup:read_html")),
    ".docx": _imported_on_use("markup:read_docx"),
    ".pdf": _imported_on_use("pdf:read_pdf"),
}
_READERS: dict[str, Reader] = {
    **_DOCUMENT_READERS,
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv"), read_delimited),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), read_json),
    **dict.fromkeys((".xlsx", ".xlsm"), _imported_on_use("workbook:read_workbook")),
    ".parquet": arrow.read_parquet,
    **dict.fromkeys((".conll", ".conllu", ".iob", ".iob2"), read_conll),
    **dict.fromkeys((".train", ".valid", ".test"), _read_by_content),
}


def open_source(
    data: str,
    config: str | None,
    split: str | None,
    preferred: Sequence[str],
    preview: bool,
    revision: str | None = None,
) -> "Source":
    """Return the source at a path, or the Hub dataset of that name at `revision`.

    `preferred` lists the splits to take when none was asked for. A preview streams from the Hub.
    """
    path = expand_home(data)
    if path.is_file():
        return _Files(path.parent, [path])
    if path.is_dir() and arrow.is_saved_dataset(path):
        return _Dataset(path.name, arrow.open_saved_dataset(path, split, preferred))
    if path.is_dir():
        return _open_folder(path, split, preferred)
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", data) and data_suffix(path.name) not in _READERS:
        from finetune_engine.data.sources.hub import HubSplit  # `datasets` is slow to import.

        found, origin = HubSplit(data, config, split, preferred).open(revision, stream=preview)
        if isinstance(found, list):
            return _Files(Path(os.path.commonpath([file.parent for file in found])), found, origin=origin)
        return _Dataset(data, found, origin)
    siblings = [sibling.name for sibling in path.parent.iterdir()] if path.parent.is_dir() else []
    hint = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(path.name, siblings, 1, 0.8))
    raise InputError(
        "Data not found",
        f"There is no file or folder {path}.{hint}",
        "Check the path, or give a Hub dataset as owner/name.",
    )


@dataclass(frozen=True)
class _Files:
    """Reads each of some files as one table."""

    root: Path
    files: list[Path]
    left_out: Sequence[Path] = ()
    origin: HubOrigin | None = None
    """Where on the Hub the rows are from, or None if they are local."""

    @property
    def table_count(self) -> int:
        return len(self.files)

    def tables(self, context: ReadContext) -> Iterator[Table]:
        if self.left_out:
            names = ", ".join(path.name for path in self.left_out[:5])
            if len(self.left_out) > 5:
                names += ", …"
            context.warnings.add(f"Left out of the folder, as another split or not data: {names}.")
        for path in self.files:
            context.layout = Layout(file=path)
            reader = _READERS.get(data_suffix(path.name), _read_by_content)
            yield replace(reader(path, context), name=str(path.relative_to(self.root)))

    def fingerprint(self) -> str:
        """Return a hash that changes whenever the content does."""
        digest = xxhash.xxh3_128(repr([path.name for path in self.left_out]).encode())
        for path in self.files:
            digest.update(f"{path.relative_to(self.root)}:{path.stat().st_size}:".encode(errors="surrogateescape"))
            _hash_file(digest, path)
        return digest.hexdigest()

    def copied_to(self, folder: Path) -> Self:
        """Return a copy of the source in an empty folder, which nobody else will save over."""
        if self.origin:
            return self
        copies = [folder / path.relative_to(self.root) for path in self.files]
        for path, copy in zip(self.files, copies, strict=True):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
        return replace(self, root=folder, files=copies)


@dataclass(frozen=True)
class _Dataset:
    """Reads one split that the `datasets` library has loaded."""

    name: str
    dataset: "datasets.Dataset | datasets.IterableDataset"
    origin: HubOrigin | None = None
    table_count: int = 1

    def tables(self, context: ReadContext) -> Iterator[Table]:
        context.layout = Layout(dataset=self.dataset)
        table = arrow.dataset_table(self.name, self.dataset, context)
        yield replace(table, rows=self._from_hub(table)) if self.origin else table

    def _from_hub(self, table: Table) -> Iterator[Row | BadRow | Document]:
        from finetune_engine.data.sources.hub import explaining_hub_errors

        with explaining_hub_errors(self.name):  # A stream downloads its rows as they are read.
            yield from table.rows

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128()
        for file in self.dataset.cache_files:
            _hash_file(digest, Path(file["filename"]))
        return digest.hexdigest()

    def copied_to(self, folder: Path) -> Self:
        return self


Source = _Files | _Dataset
"""A source is one or more tables that can be read any number of times."""


def _hash_file(digest: xxhash.xxh3_128, path: Path) -> None:
    with explaining_damage(path), path.open("rb") as file:
        while block := file.read(2**22):
            digest.update(block)


def _open_folder(root: Path, split: str | None, preferred: Sequence[str]) -> _Files:
    """Return a folder's data files, or only those of one split where their names mark splits."""
    visible = [
        path
        for path in sorted(root.rglob("*"))
        if path.is_file() and not any(part.startswith((".", "~$")) for part in path.relative_to(root).parts)
    ]
    files = [path for path in visible if data_suffix(path.name) in _READERS and not is_documentation(path.name)]
    # Documents beside tables are not examples. A name such as "test" marks a split among texts only if all have one.
    tables = [path for path in files if data_suffix(path.name) not in _DOCUMENT_READERS]
    files = tables or files
    if not files:
        raise InputError("No data in the folder", f"{root} holds no file that can be read.", "Choose a data file.")
    splits = {path: split_of(path.relative_to(root)) for path in files}
    if tables and "train" not in splits.values() and any(splits.values()):  # As in data.jsonl beside test.jsonl.
        splits = {path: name or "train" for path, name in splits.items()}
    named = sorted({name for name in splits.values() if name})
    if split or "train" in named or (named and all(splits.values())):
        chosen = arrow.choose_split(root.name, named, SPLIT_WORDS.get(split or "", split), preferred)
        if tables or all(splits.values()):
            files = [path for path in files if splits[path] == chosen]
    return _Files(root, files, sorted(set(visible) - set(files)))

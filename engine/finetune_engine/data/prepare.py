"""From a spec to examples, through the cache."""

import fcntl
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from finetune_engine.contract.errors import FinetuneError, summarise
from finetune_engine.contract.reports import DroppedRow, no_data, nothing_to_train_on
from finetune_engine.contract.spec import Spec
from finetune_engine.data import split
from finetune_engine.data.cache import TokenStore, write_store
from finetune_engine.data.examples import Examples, choose_max_length, cut
from finetune_engine.data.render import Renderer
from finetune_engine.data.scan import Scan
from finetune_engine.data.sources import Source, open_source
from finetune_engine.util.disk import atomic_dir
from finetune_engine.util.locations import cache_dir
from finetune_engine.util.progress import Progress
from finetune_engine.util.units import plural

_PREVIEW_SECONDS = 0.4


@dataclass(frozen=True)
class Prepared:
    source: Source
    examples: Examples
    max_length: int

    def dropped(self) -> list[DroppedRow]:
        """The rows that gave no example, in file order."""
        store = self.examples.store
        sequences, names = store.sequences, store.summary.table_names
        keys = row_keys(store)
        lost = (sequences["first_reply"] == 0) & ~np.isin(keys, keys[self.examples.index["sequence"]])
        too_long = f"does not fit max_length {self.max_length:,} up to the end of its first reply"
        rows = [*store.summary.dropped, *((int(s["table"]), int(s["row"]), too_long) for s in sequences[lost])]
        return [
            DroppedRow(row=row, reason=reason, file=names[table] if len(names) > 1 else None)
            for table, row, reason in sorted(rows)
        ]

    def require_examples(self) -> None:
        if not len(self.examples):
            raise nothing_to_train_on(self.dropped())


@dataclass(frozen=True)
class RunData:
    train: Examples
    held_out: Examples
    notices: list[str]
    fingerprint: str
    """Changes whenever the training examples do."""

    @property
    def held_out_fingerprint(self) -> str:
        return _fingerprint(self.held_out)


def row_keys(store: TokenStore) -> np.typing.NDArray[np.int64]:
    """One number for each sequence that tells the rows of all tables apart."""
    return np.asarray(store.sequences["table"].astype(np.int64) << 40 | store.sequences["row"])


def prepare(
    spec: Spec, renderer: Renderer, model_limit: int | None, progress: Progress, *, preview: bool = False
) -> Prepared:
    """A preview covers only the rows that can be rendered at once, whatever the size of the data."""
    if spec.data is None:
        raise no_data()
    progress("Reading the data", None)
    source = open_source(spec.data, spec.data_config, spec.data_split, ["train"], preview)
    return _prepare(source, spec, renderer, model_limit, progress, preview)


def prepare_eval_data(spec: Spec, renderer: Renderer, max_length: int, progress: Progress) -> Prepared:
    assert spec.eval_data is not None
    config = spec.data_config if spec.eval_data == spec.data else None
    source = open_source(spec.eval_data, config, spec.eval_split, ["validation", "test"], preview=False)
    settings = spec.replace({"data_config": config, "max_length": max_length})
    prepared = _prepare(source, settings, renderer, None, progress, preview=False)
    prepared.require_examples()
    return prepared


def prepare_run(spec: Spec, renderer: Renderer, model_limit: int | None, progress: Progress) -> RunData:
    prepared = prepare(spec, renderer, model_limit, progress)
    prepared.require_examples()
    examples = split.sample(prepared.examples, spec.sampled(len(prepared.examples)), spec.seed)
    notices = []
    if spec.eval_data is None:
        train, held_out = split.hold_out(examples, spec.eval_fraction, spec.seed)
        if spec.eval_fraction and not len(held_out):
            notices.append("Nothing is held out: too few examples have a prompt of their own.")
    else:
        given = prepare_eval_data(spec, renderer, prepared.max_length, progress)
        train, held_out = examples, split.without_prompts_of(given.examples, examples)
        if dropped := given.dropped():
            notices.append(f"eval_data loses {plural(len(dropped), 'row')}; {dropped[0].place} {dropped[0].reason}.")
        if seen := len(given.examples) - len(held_out):
            notices.append(f"eval_data loses {plural(seen, 'example')} whose prompt is also trained on.")
    return RunData(train, held_out, notices, _fingerprint(train))


def _fingerprint(examples: Examples) -> str:
    digest = xxhash.xxh3_128(examples.store.sequences["row_hash"].tobytes())
    for field in ("sequence", "length"):
        digest.update(examples.index[field].tobytes())
    return digest.hexdigest()


def _prepare(
    source: Source, spec: Spec, renderer: Renderer, model_limit: int | None, progress: Progress, preview: bool
) -> Prepared:
    try:
        store = _preview(source, spec, renderer, progress) if preview else _cached(source, spec, renderer, progress)
    except OSError as error:
        raise FinetuneError(
            "Cannot write the token cache",
            summarise(error),
            f"Free some space in {cache_dir()}, or set FINETUNE_HOME to a folder on a larger disk.",
        ) from None
    max_length = choose_max_length(store, spec, model_limit)
    return Prepared(source, cut(store, max_length), max_length)


def _preview(source: Source, spec: Spec, renderer: Renderer, progress: Progress) -> TokenStore:
    with tempfile.TemporaryDirectory() as folder:  # Mapped files outlive their names.
        write_store(Path(folder), Scan(source, spec, preview=True), renderer, progress, _PREVIEW_SECONDS)
        return TokenStore.open(Path(folder))


def _cached(source: Source, spec: Spec, renderer: Renderer, progress: Progress) -> TokenStore:
    settings = (spec.data_config, spec.columns, spec.system_prompt, renderer.has_own_template)
    key = xxhash.xxh3_128_hexdigest(
        repr((_code_hash(), source.fingerprint(), renderer.fingerprint(), settings)).encode()
    )
    folder = cache_dir() / "tokens" / key
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # One process tokenises; the others wait, and then map its files.
        if not folder.exists():
            with atomic_dir(folder) as staged:
                write_store(staged, Scan(source, spec), renderer, progress)
    return TokenStore.open(folder)


def _code_hash() -> str:
    """Of this package's source, so that no release is served tokens that an earlier one rendered differently."""
    return xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))))

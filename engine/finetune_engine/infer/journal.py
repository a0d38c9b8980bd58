"""The journal keeps `predict`'s finished rows beside its output file, so that an interrupted call can go on.

Its first line identifies the job. Each later line is one row's prediction, as a JSON array.
"""

import contextlib
import fcntl
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple, Self

import xxhash

from finetune_engine.contract.errors import InputError
from finetune_engine.data.output.table_files import writing


class Prediction(NamedTuple):
    """The fields are named as the columns that `predict` adds."""

    prediction: str | float | None
    confidence: float | None = None
    reasoning: str | None = None
    problem: str | None = None


class Journal:
    def __init__(self, out: Path, path: Path, file: IO[bytes], header: bytes) -> None:
        """Keep the file's whole lines if it belongs to this job, and otherwise start it anew."""
        self._out = out
        self._path = path
        self._file = file
        self.rows = 0
        file.seek(0)
        if file.readline() != header:
            file.truncate(0)
            file.write(header)
            file.flush()
            return
        end = file.tell()
        for line in file:
            if not line.endswith(b"\n"):  # The last call was killed in mid-line.
                break
            self.rows += 1
            end += len(line)
        file.truncate(end)

    @classmethod
    @contextlib.contextmanager
    def open(cls, out: Path, job: object) -> Iterator[Self]:
        """Yield the journal for the output file. `job` must change whenever the predictions would."""
        path = out.with_name(f".{out.name}.journal")
        header = f"{xxhash.xxh3_128_hexdigest(repr((job, Prediction._fields)).encode())}\n".encode()
        with contextlib.ExitStack() as stack:
            with writing(out):
                path.parent.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(path.open("a+b"))
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    cause = f"Another `predict` is writing {out}."
                    next_step = "Wait for it, or choose another name."
                    raise InputError("The file is being written", cause, next_step) from None
                journal = cls(out, path, file, header)
            try:
                yield journal
            finally:
                if not journal.rows:
                    journal.delete()
                with contextlib.suppress(OSError):  # After a write that failed, closing fails in the same way.
                    file.close()

    def append(self, predictions: Sequence[Prediction]) -> None:
        with writing(self._out):
            self._file.write("".join(f"{json.dumps(prediction)}\n" for prediction in predictions).encode())
            self._file.flush()
        self.rows += len(predictions)

    def read(self) -> Iterator[Prediction]:
        with self._path.open("rb") as file:
            file.readline()
            for line in file:
                yield Prediction(*json.loads(line))

    def delete(self) -> None:
        self._path.unlink(missing_ok=True)

"""The detached parent of `accelerate launch`: `python -m finetune_engine.runs.supervisor RUN COMMAND...`.

It turns signals into stop requests, since a forwarded one would kill the engine in mid-save, and it records an end
for an engine that could not.
"""

import signal
import subprocess
import sys

from finetune_engine.errors import FinetuneError
from finetune_engine.events import End, Error, EventReader
from finetune_engine.folder import RunFolder

_LOG_TAIL_BYTES = 8000


def supervise(folder: RunFolder, command: list[str]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: folder.request_stop())
    signal.signal(signal.SIGHUP, lambda *_: None)
    reader = EventReader(folder.events_file, offset=folder.events_file.stat().st_size)
    status = subprocess.run(command, start_new_session=True, check=False).returncode
    if not any(isinstance(event, End) for event in reader.read()):
        folder.emit(Error.of(_explain(folder, status)))
        folder.emit(End(status="failed"))


def _explain(folder: RunFolder, status: int) -> FinetuneError:
    with folder.log_file.open("rb") as log:
        log.seek(max(0, log.seek(0, 2) - _LOG_TAIL_BYTES))
        lines = log.read().decode(errors="replace").strip().splitlines() or [""]
    resume = f"`finetune-tui resume {folder.path}` continues from the last checkpoint."
    if status == -signal.SIGKILL or "SIGKILL" in lines[-1]:
        return FinetuneError("The engine was killed", "Most likely the host ran out of RAM.", f"Free some. {resume}")
    errors = [line for line in lines if "Error" in line and "CalledProcessError" not in line and line[:1].isalpha()]
    cause = f"It exited with status {status}. {(errors or lines)[-1][:300]}"
    return FinetuneError("The engine ended unexpectedly", cause, f"Read {folder.log_file}. {resume}")


if __name__ == "__main__":
    supervise(RunFolder.at(sys.argv[1]), sys.argv[2:])

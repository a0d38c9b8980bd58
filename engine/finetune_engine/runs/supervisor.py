"""The detached parent of `accelerate launch`: `python -m finetune_engine.runs.supervisor RUN COMMAND...`.

It turns signals into stop requests, since a forwarded one would kill the engine in mid-save, and it records an end
for an engine that could not.
"""

import os
import re
import signal
import subprocess
import sys

from finetune_engine.errors import FinetuneError
from finetune_engine.events import End, Error, Event, EventReader, Notice
from finetune_engine.folder import RunFolder

_LOG_TAIL_BYTES = 16000
_NO_PEER_TO_PEER = {"NCCL_P2P_DISABLE": "1"}


def supervise(folder: RunFolder, command: list[str]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: folder.request_stop())
    signal.signal(signal.SIGHUP, lambda *_: None)
    status, events = _launch(folder, command, {})
    if folder.hang_marker.exists() and os.environ.get("NCCL_P2P_DISABLE") != "1":
        folder.emit(Notice(message="The cards' first exchange hung, so the run starts again with NCCL_P2P_DISABLE=1."))
        status, events = _launch(folder, command, _NO_PEER_TO_PEER)
    if not any(isinstance(event, End) for event in events):
        if not any(isinstance(event, Error) for event in events):
            folder.emit(Error.of(_explain(folder, status)))
        folder.emit(End(status="failed"))


def _launch(folder: RunFolder, command: list[str], variables: dict[str, str]) -> tuple[int, list[Event]]:
    folder.hang_marker.unlink(missing_ok=True)
    reader = EventReader.from_now(folder.events_file)
    status = subprocess.run(command, env=os.environ | variables, start_new_session=True, check=False).returncode
    return status, reader.read()


def _explain(folder: RunFolder, status: int) -> FinetuneError:
    with folder.log_file.open("rb") as log:
        log.seek(max(0, log.seek(0, 2) - _LOG_TAIL_BYTES))
        tail = log.read().decode(errors="replace").strip()
    lines = tail.splitlines() or [""]
    resume = f"`finetune-tui resume {folder.path}` continues from the last checkpoint."
    if folder.hang_marker.exists():
        next_step = "Set NCCL_DEBUG=INFO and resume to see why, or resume on one card with --set devices=1."
        return FinetuneError("The devices cannot reach each other", "Their first exchange never ended.", next_step)
    who, how = "The engine", lines[-1]
    # torchrun ends with a report on the rank that failed first.
    if first := re.search(
        r"Root Cause.*?rank +: (\d+).*?exitcode +: (-?\d+)", tail[tail.rfind("Root Cause") :], re.DOTALL
    ):
        who, status = f"Rank {first[1]}", int(first[2])
    if status == -signal.SIGKILL or "SIGKILL" in how:
        return FinetuneError(f"{who} was killed", "Most likely the host ran out of RAM.", f"Free some. {resume}")
    errors = [
        line for line in lines if re.match(r"[\w.]*Error\b", line) and not re.search("CalledProcess|ChildFailed", line)
    ]
    cause = f"It exited with status {status}. {errors[-1][:300] if errors else ''}".strip()
    return FinetuneError(f"{who} ended unexpectedly", cause, f"Read {folder.log_file}. {resume}")


if __name__ == "__main__":
    supervise(RunFolder.at(sys.argv[1]), sys.argv[2:])

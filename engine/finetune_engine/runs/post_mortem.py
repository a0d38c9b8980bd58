"""Why an engine ended without saying so itself, from its exit status and the end of its log."""

import re
import signal

from finetune_engine.contract.errors import FinetuneError
from finetune_engine.contract.run_folder import RunFolder

_LOG_TAIL_BYTES = 16000


def explain_death(folder: RunFolder, status: int) -> FinetuneError:
    with folder.log_file.open("rb") as log:
        log.seek(max(0, log.seek(0, 2) - _LOG_TAIL_BYTES))
        tail = log.read().decode(errors="replace").strip()
    lines = tail.splitlines() or [""]
    resume = f"`finetune-tui resume {folder.path}` continues from the last checkpoint."
    if folder.has_request("kill"):
        return FinetuneError("The run was ended by force", "It had no chance to save.", resume)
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

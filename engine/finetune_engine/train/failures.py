"""From an exception in the engine to a title, a cause and a next step."""

import errno
import re
import time

from safetensors import SafetensorError

from finetune_engine.contract.errors import FinetuneError, summarise
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.hardware import DeviceKind
from finetune_engine.hardware.installation import explain_broken_installation
from finetune_engine.plan.forecast import PlanFacts
from finetune_engine.train.checkpoints import disk_full
from finetune_engine.train.out_of_memory import is_out_of_memory

_LOST_CONTACT = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exited")
_NO_ROOM = re.compile(rf"(Errno|os error) ({errno.ENOSPC}|{errno.EDQUOT}|{errno.EFBIG})\b")
_SECONDS_FOR_THE_REAL_CAUSE = 5


def explain(error: Exception, folder: RunFolder, kind: DeviceKind) -> FinetuneError:
    resume = f"`finetune-tui resume {folder.path}`"
    if broken := explain_broken_installation(error):
        return broken
    if isinstance(error, FinetuneError):
        return error
    if is_out_of_memory(error):
        facts = PlanFacts.read(folder, spec := folder.read_spec())
        advice = (
            facts.what_would_fit(spec, kind) if facts else "A new run needs less with a lower max_length, or QLoRA."
        )
        return FinetuneError("Out of memory", summarise(error)[:200], f"{advice} Or free some memory, and {resume}.")
    if _NO_ROOM.search(str(error)):
        return disk_full(folder, f"{summarise(error)}.")
    if isinstance(error, OSError | SafetensorError):
        return FinetuneError("A file could not be read or written", summarise(error), f"Check the disk, then {resume}.")
    return FinetuneError.unexpected(error, f"{folder.log_file} has the traceback.")


def explain_for_rank(error: Exception, folder: RunFolder, kind: DeviceKind, rank: int) -> FinetuneError:
    if isinstance(error, RuntimeError) and _LOST_CONTACT.search(str(error)):
        # Only an echo of another rank's death. If that was on this machine, torchrun ends this process meanwhile.
        time.sleep(_SECONDS_FOR_THE_REAL_CAUSE)
        next_step = f"Read the other machines' output. Then start them again, and `finetune-tui resume {folder.path}`."
        return FinetuneError("Another rank is gone", f"Rank {rank} lost contact with it.", next_step)
    explained = explain(error, folder, kind)
    return FinetuneError(explained.title, f"On rank {rank}: {explained.cause}", explained.next_step)

"""Starting and stopping a run."""

import subprocess
import sys
import threading
from collections.abc import Mapping

from finetune_engine.errors import InputError
from finetune_engine.events import Phase
from finetune_engine.folder import RunFolder
from finetune_engine.hardware import Box
from finetune_engine.reports import no_data
from finetune_engine.runs import history
from finetune_engine.runs.launching import check_launchable, plan_launch, write_launch_files
from finetune_engine.runs.processes import child_environment
from finetune_engine.runs.state import RunState
from finetune_engine.spec import RESUME_KEYS, Spec


def start(folder: RunFolder, box: Box) -> None:
    """Launch the engine, detached, from the run's last checkpoint if it has one."""
    spec = folder.read_spec()
    if spec.data is None:
        raise no_data()
    _require_startable(folder)
    check_launchable(spec, box)
    launch = plan_launch(folder, spec, box)
    # The supervisor inherits the lock, so there is no moment at which the run looks dead.
    with folder.lock("supervisor") as lock, folder.log_file.open("ab") as log:
        folder.clear_requests()
        write_launch_files(launch)
        folder.emit(Phase(name="Starting the engine" if spec.machines == 1 else "Waiting for the other machines"))
        supervisor = subprocess.Popen(
            [sys.executable, "-m", "finetune_engine.runs.supervisor", str(folder.path), *launch.command()],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=child_environment(launch.environment()),
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
    threading.Thread(target=supervisor.wait, daemon=True).start()  # Leaves no zombie under a long-lived wizard.
    history.remember(folder)


def amend(folder: RunFolder, settings: Mapping[str, str], box: Box) -> None:
    """Change how a run goes on, but never what it learns."""
    _require_startable(folder)
    spec = folder.read_spec()
    changed = Spec.from_keys(spec.by_key() | dict(settings), [*spec.set_by_user, *settings])
    if "strategy" not in settings and (changed.strategy, changed.world_size > 1) == ("single", True):
        changed = changed.replace({"strategy": "ddp"})
    elif settings.get("strategy") == "single" and "devices" not in settings:
        changed = changed.replace({"devices": 1})
    before, after = spec.by_key(), changed.by_key()
    if fixed := [key for key in settings if key not in RESUME_KEYS and before[key] != after[key]]:
        raise InputError(
            "That would change what is learnt",
            f"A run keeps its {' and '.join(fixed)}. Only these can change: {', '.join(RESUME_KEYS)}.",
            "Start a new run with the other settings.",
        )
    is_respread = (spec.strategy, spec.world_size) != (changed.strategy, changed.world_size)
    if is_respread and "zero2" in (spec.strategy, changed.strategy) and folder.checkpoints():
        cause = "Its checkpoints have a format of their own, for one number of devices."
        raise InputError("DeepSpeed cannot take that change", cause, "Resume as it was, or start a new run.")
    check_launchable(changed, box)
    folder.replace_spec(changed)
    write_launch_files(plan_launch(folder, changed, box))


def stop(folder: RunFolder) -> None:
    """Ask the engine to save and end after the step that it is on."""
    if not folder.is_live():
        raise InputError(
            "This run is not training",
            f"No engine is working on {folder.path}.",
            f"`finetune-tui watch {folder.path}` shows how it ended.",
        )
    folder.request_stop()


def _require_startable(folder: RunFolder) -> None:
    status = RunState.read(folder).status
    if status == "running":
        raise folder.already_running()
    if status == "finished":
        cause = f"All the steps of {folder.path} are done."
        raise InputError("This run is finished", cause, f"Talk to it with `finetune-tui chat {folder.path}`.")

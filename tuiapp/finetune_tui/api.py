"""The Python API. Each call does what the command of its name does, and returns what its `--json` prints."""

import os
import time
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from finetune_engine.contract.errors import FinetuneError
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.hardware import detect
from finetune_engine.hardware.gpu_table import machine_from_gpu_name
from finetune_engine.runs.create import check_unused
from finetune_engine.runs.state import RunState
from finetune_engine.util.progress import ignore_progress
from finetune_engine.worker.client import Worker
from finetune_tui.draft import Draft
from finetune_tui.guide.cell import notebook

__all__ = ["FinetuneError", "chat", "notebook", "plan", "train"]

Place = str | os.PathLike[str]


def plan(
    model: Place, data: Place | None = None, *, settings: Mapping[str, Any] | None = None, hardware: str | None = None
) -> dict[str, Any]:
    """Recommend a set-up, for this box or for `hardware` such as "4xL4". `settings` are spec keys."""
    draft = Draft(_keys(model, data, settings), machine_from_gpu_name(hardware) if hardware else detect())
    with Worker() as worker:
        return dict(to_jsonable_python(draft.plan(worker, ignore_progress).as_json(), inf_nan_mode="null"))


def train(
    model: Place, data: Place, *, out: Place | None = None, settings: Mapping[str, Any] | None = None, wait: bool = True
) -> dict[str, Any]:
    """Plan and train. The run is detached, so interrupting the wait leaves it going."""
    draft = Draft(_keys(model, data, settings), out=None if out is None else os.fspath(out))
    check_unused(draft.folder())
    with Worker() as worker:
        made = draft.plan(worker, ignore_progress)
    state = RunState.read(draft.start(made, made.require_recommended()))
    while wait and state.status == "running":
        time.sleep(0.5)
        state.refresh()
    if failure := state.failure():
        raise failure
    return state.as_json()


def chat(run: Place, prompt: str, *, base: bool = False) -> str:
    """One greedy reply. The model is loaded for each call."""
    folder, pieces = RunFolder.open(os.fspath(run)), list[str]()
    with Worker() as worker:
        worker.load_chat(folder, base)
        worker.reply([{"role": "user", "content": prompt}], pieces.append, base=base)
    return "".join(pieces)


def _keys(model: Place, data: Place | None, settings: Mapping[str, Any] | None) -> dict[str, Any]:
    return {"model": os.fspath(model), **({} if data is None else {"data": os.fspath(data)}), **(settings or {})}

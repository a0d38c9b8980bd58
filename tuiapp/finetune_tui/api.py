"""Each function of the Python API does what the command of its name does, and returns what its `--json` prints."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

from pydantic_core import to_jsonable_python

from finetune_engine.commands import Command
from finetune_engine.commands.audit import Audit
from finetune_engine.commands.chat import Chat, LoadChat
from finetune_engine.commands.compare import Compare
from finetune_engine.commands.evaluate import Evaluate
from finetune_engine.commands.predict import Predict
from finetune_engine.contract.errors import BadResultError, FinetuneError  # noqa: F401 - part of the API
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.runs.state import RunState
from finetune_engine.runs.travel import open_run, open_with_settings, open_with_task
from finetune_engine.util.progress import ignore_progress
from finetune_engine.worker.client import Worker
from finetune_tui.draft import Draft, Settings, start_run
from finetune_tui.guide.cell import guide_in_cell

StrPath = str | os.PathLike[str]
Data = StrPath | Sequence[StrPath]
"""One source, or several to mix."""


def plan(
    model: StrPath | None = None,
    data: Data | None = None,
    *,
    settings: Settings | None = None,
    hardware: str | None = None,
) -> dict[str, Any]:
    """Recommend a set-up, for this machine or for `hardware` such as "4xL4". `settings` are spec keys."""
    draft = Draft.from_arguments(_all_settings(model, data, settings), hardware=hardware or None)
    with Worker() as worker:
        return dict(to_jsonable_python(draft.plan(worker, ignore_progress).as_json(), inf_nan_mode="null"))


def train(
    model: StrPath | None = None,
    data: Data | None = None,
    *,
    out: StrPath | None = None,
    settings: Settings | None = None,
    wait: bool = True,
) -> dict[str, Any]:
    """Plan and train. Without a model, the planner chooses.

    The run is detached, so interrupting the wait leaves it going. One that ends worse than it began raises
    `BadResultError`, whose `result` is what would have been returned.
    """
    draft = Draft.from_arguments(_all_settings(model, data, settings), os.fspath(out) if out else None)
    with Worker() as worker:
        run_plan = draft.plan(worker, ignore_progress)
        folder = draft.create(run_plan, run_plan.require_recommended())
        start_run(folder, worker)
    state = RunState.read(folder)
    if wait:
        state.wait()
    if failure := state.failure() or state.bad_result():
        raise failure
    return state.as_json()


def chat(run: StrPath, prompt: str, *, base: bool = False, settings: Settings | None = None) -> str:
    """Return one greedy answer, without its reasoning. Notices are warnings. Each call loads the model again."""
    folder, task = open_with_task(os.fspath(run), settings or {}, ignore_progress)
    pieces: list[str] = []
    with Worker() as worker:
        worker.run(LoadChat(folder, base, task=task))
        reply = worker.run(Chat([{"role": "user", "content": prompt}], base), on_text=pieces.append)
    for notice in reply.notices:
        warnings.warn(notice, stacklevel=2)
    return "".join(pieces)


def evaluate(
    run: StrPath,
    data: StrPath | None = None,
    *,
    rows: int | None = None,
    mistakes: StrPath | None = None,
    settings: Settings | None = None,
) -> dict[str, Any]:
    """Score a run's model and its base, on `data` or else on the held-out examples."""
    folder, settings = open_with_settings(os.fspath(run), settings or {}, ignore_progress)
    return _run(Evaluate(folder, _name(data), rows, mistakes=_name(mistakes), settings=settings))


def predict(
    run: StrPath, data: StrPath, out: StrPath, *, prompt_column: str | None = None, settings: Settings | None = None
) -> dict[str, Any]:
    """Write `out`: the table `data`, with the model's prediction for each row."""
    folder, settings = open_with_settings(os.fspath(run), settings or {}, ignore_progress)
    return _run(Predict(folder, os.fspath(data), os.fspath(out), prompt_column, settings))


def compare(
    runs: Sequence[StrPath], data: StrPath | None = None, *, rows: int | None = None, settings: Settings | None = None
) -> dict[str, Any]:
    """Rank runs on the same rows, none of which any of them trained on."""
    return _run(Compare([_open(run, settings) for run in runs], _name(data), rows))


def audit(
    run: StrPath, out: StrPath | None = None, *, rows: int | None = None, settings: Settings | None = None
) -> dict[str, Any]:
    """List the rows of a run's data that are likeliest to be wrong."""
    return _run(Audit(_open(run, settings), rows, _name(out)))


def notebook(
    model: StrPath | None = None,
    data: Data | None = None,
    *,
    settings: Settings | None = None,
    unattended: bool | None = None,
) -> str | None:
    """Guide a run from a notebook cell, and return its folder. What is named here is not asked for.

    Where nobody can answer, or with `unattended`, it takes the recommended choices, trains and scores, and raises any
    error. Otherwise it prints the error and returns None.
    """
    return guide_in_cell(_all_settings(model, data, settings), unattended)


def _run(command: Command[Any]) -> dict[str, Any]:
    with Worker() as worker:
        return dict(worker.run(command).model_dump(mode="json"))


def _name(path: StrPath | None) -> str | None:
    return None if path is None else os.fspath(path)


def _open(run: StrPath, settings: Settings | None) -> RunFolder:
    return open_run(os.fspath(run), settings or {}, ignore_progress)


def _all_settings(model: StrPath | None, data: Data | None, settings: Settings | None) -> Settings:
    paths: dict[str, object] = {} if model is None else {"model": os.fspath(model)}
    if data is not None:
        paths["data"] = os.fspath(data) if isinstance(data, str | os.PathLike) else [os.fspath(one) for one in data]
    return {**paths, **(settings or {})}

"""The commands that start, follow, stop and list runs."""

import shlex
import time
from typing import Annotated

import typer
from rich.table import Table

from finetune_engine.errors import InputError
from finetune_engine.folder import RunFolder
from finetune_engine.hardware import detect
from finetune_engine.runs import control
from finetune_engine.runs.create import check_trainable, create_run, default_folder
from finetune_engine.runs.history import past_runs
from finetune_engine.runs.launching import start_commands
from finetune_engine.runs.state import RunState
from finetune_engine.spec import METHOD_NAMES, parse_assignments
from finetune_tui.cli import options
from finetune_tui.cli.follow import conclude, follow
from finetune_tui.cli.output import print_json, say, show
from finetune_tui.cli.planning import plan_into
from finetune_tui.text import literal
from finetune_tui.views.runs import status_view, steps_done


def train(
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="A folder written by `plan --out`.")] = None,
    model: options.Model = None,
    data: options.Data = None,
    prompt_column: options.PromptColumn = None,
    response_column: options.ResponseColumn = None,
    text_column: options.TextColumn = None,
    assignments: options.Assignments = None,
    preset: options.Preset = None,
    out: options.Out = None,
    detach: options.Detach = False,
    as_json: options.AsJson = False,
) -> None:
    """Train a planned run, or plan and train a new one. Never asks a question."""
    columns, box = (prompt_column, response_column, text_column), detect()
    if run is None:
        request = options.request_from(model, data, columns, assignments, preset)
        folder = default_folder(request) if out is None else RunFolder.at(out)
        plan = plan_into(folder, request, box)
        option = plan.require_recommended()
        check_trainable(plan, option, box)
        create_run(folder, plan, option, box)
        say(f"{METHOD_NAMES[option.spec.method]}: {option.verdict}")
    elif any((model, data, *columns, assignments, preset, out)):
        cause = "A run folder has its settings in its run.yaml."
        raise InputError("A run folder and settings were both given", cause, "Edit that file, or leave out RUN.")
    else:
        folder = RunFolder.open(run)
    _start(folder, detach, as_json)


def resume(
    run: options.Run,
    assignments: options.Assignments = None,
    detach: options.Detach = False,
    as_json: options.AsJson = False,
) -> None:
    """Continue a run from its last checkpoint."""
    folder = RunFolder.open(run)
    if assignments:
        control.amend(folder, parse_assignments(assignments), detect())
    _start(folder, detach, as_json)


def watch(run: options.Run, as_json: options.AsJson = False) -> None:
    """Follow a run, or show how it went. Leaving never stops it."""
    follow(RunState(RunFolder.open(run)), owns_run=False, as_json=as_json)


def stop(run: options.Run, as_json: options.AsJson = False) -> None:
    """Save a checkpoint and the model so far, then stop."""
    state = RunState(RunFolder.open(run))
    control.stop(state.folder)
    say("Stopping after the current step.")
    while state.folder.is_live():
        time.sleep(0.2)
    conclude(state, as_json)


def runs(as_json: options.AsJson = False) -> None:
    """List your runs, the newest first."""
    states = [RunState.read(folder) for folder in past_runs()]
    if as_json:
        print_json({"runs": [state.as_json() for state in states]})
        return
    table = Table("Status", "Steps", box=None)
    table.add_column("Folder", overflow="fold")
    for state in states:
        table.add_row(status_view(state), steps_done(state), literal(str(state.folder.path)))
    show(table if states else "No runs yet.")


def _start(folder: RunFolder, detach: bool, as_json: bool) -> None:
    state = RunState.read(folder)
    if state.status == "ready":  # Otherwise they were shown by the command that started it.
        for notice in state.notices:
            say(f"Notice: {notice}")
    control.start(folder, detect())
    say(f"Run folder: {shlex.quote(str(folder.path))}")
    for machine, command in enumerate(start_commands(folder, folder.read_spec())[1:], 1):
        say(f"On machine {machine}, run: {command}")
    if detach:
        conclude(state, as_json)
    else:
        follow(state, owns_run=True, as_json=as_json)

"""These options are shared by several commands, and most of them stand for spec keys."""

from typing import Annotated

import typer

from finetune_engine.contract.presets import recipe
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import parse_assignments
from finetune_engine.runs import travel
from finetune_tui.cli.output import progress_display
from finetune_tui.draft import Settings

Run = Annotated[str, typer.Argument(metavar="RUN", help="A run folder.")]
Model = Annotated[
    str | None,
    typer.Option(
        "--model", help="A Hub id, a model's folder, or a run to go on from. Without it, the planner chooses."
    ),
]
Data = Annotated[
    list[str] | None, typer.Option("--data", help="A file, a folder, or a Hub dataset. Repeat it to mix several.")
]
PromptColumn = Annotated[
    str | None,
    typer.Option("--prompt-column", help="The prompt's column, or several as `a,b`, or a nested field as `a.b`."),
]
ResponseColumn = Annotated[
    str | None,
    typer.Option("--response-column", help="The reply's column or nested field. Several make a JSON object."),
]
TextColumn = Annotated[str | None, typer.Option("--text-column", help="The column to train on as plain text.")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Set a spec key. Repeat it to set several.")
]
UsageAssignments = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Set `columns.*`, `prompt_template`, `data_config`, `data_split`, `encoding`, `system_prompt` or `task`; "
        "`model` or `data`, if the run's own has moved; or `trust_remote_code=true`, to allow the run's code.",
    ),
]
Locations = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Set `model` or `data`, if the run's own has moved; or `trust_remote_code=true`, to allow the run's code.",
    ),
]
TaskAndLocations = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="`task=chat` frees the replies from labels or JSON. `model` and `data` say where those have moved to.",
    ),
]
Preset = Annotated[str | None, typer.Option("--preset", help="A recipe, which the other options override.")]
Hardware = Annotated[
    str | None,
    typer.Option("--hardware", metavar="NxGPU", help="Plan for another machine, such as 4xL4, 1x8GB or T4,ram=12GB."),
]
Checkpoint = Annotated[
    str | None, typer.Option("--checkpoint", help="Use a checkpoint in place of the final model: `best`, or its step.")
]
Out = Annotated[str | None, typer.Option("--out", metavar="RUN", help="The run folder to create.")]
Detach = Annotated[bool, typer.Option("--detach", help="Return once the run has started.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]


def open_run_with_settings(run: str, assignments: list[str] | None) -> tuple[RunFolder, dict[str, str]]:
    """Open a run, point it at any inputs that have moved, and allow its code if asked. Return the other settings."""
    with progress_display() as progress:
        return travel.open_with_settings(run, parse_assignments(assignments or []), progress)


def open_run(run: str, assignments: list[str] | None) -> RunFolder:
    """Do the same for a command whose `--set` takes nothing else."""
    with progress_display() as progress:
        return travel.open_run(run, parse_assignments(assignments or []), progress)


def open_run_with_task(run: str, assignments: list[str] | None) -> tuple[RunFolder, str | None]:
    """Do the same for a command whose `--set` can also name the task that replies are held to."""
    with progress_display() as progress:
        return travel.open_with_task(run, parse_assignments(assignments or []), progress)


def settings_from(
    model: str | None,
    data: list[str] | None,
    columns: tuple[str | None, str | None, str | None],
    assignments: list[str] | None,
    preset: str | None = None,
) -> Settings:
    """Return the spec keys that the options set. `columns` are the prompt, response and text columns."""
    keys = ("model", "data", "columns.prompt", "columns.response", "columns.text")
    sources = data[0] if data and len(data) == 1 else data or None
    flags = {key: value for key, value in zip(keys, (model, sources, *columns), strict=True) if value is not None}
    settings: Settings = {**flags, **parse_assignments(assignments or [])}
    if preset is not None:
        settings = recipe(preset).with_overrides(settings)
    return settings

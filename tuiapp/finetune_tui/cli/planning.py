"""The `hardware`, `inspect` and `plan` commands show what a run would do before it starts."""

from typing import Annotated

import typer
from rich.rule import Rule

from finetune_engine.hardware import detect
from finetune_engine.plan.recommend import Plan
from finetune_engine.runs.launch import start_commands
from finetune_engine.worker.client import Worker
from finetune_tui.cli import options
from finetune_tui.cli.output import has_terminal, print_json, print_result, progress_display, say, show
from finetune_tui.draft import Draft
from finetune_tui.text import literal, rows_view
from finetune_tui.views.data import example_view, histogram_view, labels_view, notices_view, summary_rows
from finetune_tui.views.hardware import hardware_view
from finetune_tui.views.plan import option_view, settings_view

_MAX_SHOWN_LABELS = 20


def hardware(as_json: options.AsJson = False) -> None:
    """Show the GPUs, RAM, cores and disk that a run can use."""
    machine = detect()
    print_result(machine, hardware_view(machine), as_json)


def inspect(
    paths: Annotated[list[str] | None, typer.Argument(metavar="[DATA]...", help="The same as --data.")] = None,
    model: options.Model = None,
    data: options.Data = None,
    prompt_column: options.PromptColumn = None,
    response_column: options.ResponseColumn = None,
    text_column: options.TextColumn = None,
    assignments: options.Assignments = None,
    count: Annotated[int, typer.Option("--show", min=0, help="How many examples of each source to show.")] = 3,
    as_json: options.AsJson = False,
) -> None:
    """Show exactly what would be trained on."""
    columns = (prompt_column, response_column, text_column)
    draft = Draft.from_arguments(options.settings_from(model, [*(paths or []), *(data or [])], columns, assignments))
    with Worker() as worker, progress_display() as progress:
        report = draft.read_data(worker, progress, count)
    if as_json:
        print_json(report.as_json())
        return
    show(rows_view(summary_rows(report)), Rule(f"Lengths in {report.unit}"), histogram_view(report))
    if report.labels:
        show(Rule("Labels"), labels_view(report.labels, _MAX_SHOWN_LABELS))
    for example in report.examples:
        show(Rule(literal(f"{example.source}, row {example.row}" if example.source else f"Row {example.row}")))
        show(example_view(example, report.objective, brackets=not has_terminal()), wrap=False)
    if notices := report.notices():
        show("", notices_view(notices), wrap=False)


def plan(
    model: options.Model = None,
    data: options.Data = None,
    prompt_column: options.PromptColumn = None,
    response_column: options.ResponseColumn = None,
    text_column: options.TextColumn = None,
    assignments: options.Assignments = None,
    preset: options.Preset = None,
    hardware: options.Hardware = None,
    out: options.Out = None,
    as_json: options.AsJson = False,
) -> None:
    """Recommend a set-up. With --out, write its run folder without starting it."""
    columns = (prompt_column, response_column, text_column)
    draft = Draft.from_arguments(options.settings_from(model, data, columns, assignments, preset), out, hardware)
    with Worker() as worker, progress_display() as progress:
        run_plan = draft.plan(worker, progress)
    folder = None
    commands = []
    if out is not None:
        folder = draft.save(run_plan, run_plan.require_recommended())
        commands = start_commands(folder, folder.read_spec())
    if as_json:
        print_json(run_plan.as_json() | {"run": folder.path if folder else None, "commands": commands})
    else:
        _show_plan(run_plan)
    for machine_rank, command in enumerate(commands):
        say(f"Start it with: {command}" if len(commands) == 1 else f"On machine {machine_rank}, run: {command}")


def _show_plan(run_plan: Plan) -> None:
    show(*(option_view(run_plan, option) for option in run_plan.options), "")
    warnings = list(run_plan.machine.notes) if run_plan.machine.is_imagined else []
    if run_plan.data:
        warnings += run_plan.data.notices()
    if run_plan.recommended:
        show(settings_view(run_plan, run_plan.recommended))
        warnings += run_plan.recommended.warnings
    else:
        warnings.append(f"Nothing fits. {run_plan.does_not_fit_error().next_step}")
    if warnings:
        show(notices_view(warnings), wrap=False)

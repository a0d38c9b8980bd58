"""The commands that look before a run starts."""

from pathlib import Path
from typing import Annotated

import typer
from rich.rule import Rule

from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware import Machine, detect
from finetune_engine.hardware.gpu_table import machine_from_gpu_name
from finetune_engine.plan.recommend import Plan
from finetune_engine.runs.create import check_unused, create_run, plan_run
from finetune_engine.runs.launch import start_commands
from finetune_engine.worker.client import Worker
from finetune_tui.cli import options
from finetune_tui.cli.output import has_terminal, print_json, progress_display, say, show
from finetune_tui.views.data import example_view, histogram_view, notices_view, summary_view
from finetune_tui.views.hardware import hardware_view
from finetune_tui.views.plan import option_view, settings_view


def hardware(as_json: options.AsJson = False) -> None:
    """Show the GPUs, RAM, cores and disk that a run can use."""
    machine = detect()
    if as_json:
        print_json(machine)
    else:
        show(hardware_view(machine))


def inspect(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A file, a folder, or a Hub dataset.")],
    model: options.Model = None,
    prompt_column: options.PromptColumn = None,
    response_column: options.ResponseColumn = None,
    text_column: options.TextColumn = None,
    assignments: options.Assignments = None,
    count: Annotated[int, typer.Option("--show", min=0, help="How many examples to show.")] = 3,
    as_json: options.AsJson = False,
) -> None:
    """Show exactly what would be trained on."""
    request = options.request_from(model, data, (prompt_column, response_column, text_column), assignments)
    with Worker() as worker, progress_display() as progress:
        report = worker.inspect(request, count, progress)
    if as_json:
        print_json(report.as_json())
        return
    show(summary_view(report), Rule("Lengths in tokens"), histogram_view(report))
    for example in report.examples:
        show(Rule(f"Row {example.row}"))
        show(example_view(example, brackets=not has_terminal()), wrap=False)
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
    request = options.request_from(model, data, (prompt_column, response_column, text_column), assignments, preset)
    folder = None if out is None else RunFolder.at(out)
    machine = detect(folder.path if folder else Path()) if hardware is None else machine_from_gpu_name(hardware)
    made = plan_into(folder, request, machine)
    commands = []
    if folder:
        create_run(folder, made, made.require_recommended(), machine)
        commands = start_commands(folder, folder.read_spec())
    if as_json:
        print_json(made.as_json() | {"run": folder.path if folder else None, "commands": commands})
    else:
        _show_plan(made)
    for machine_rank, command in enumerate(commands):
        say(f"Start it with: {command}" if len(commands) == 1 else f"On machine {machine_rank}, run: {command}")


def plan_into(folder: RunFolder | None, request: Spec, machine: Machine) -> Plan:
    if folder:  # Before the slow part.
        check_unused(folder)
    with Worker() as worker, progress_display() as progress:
        return plan_run(request, machine, worker, progress)


def _show_plan(made: Plan) -> None:
    show(*(option_view(made, option) for option in made.options), "")
    notices = [*made.machine.notes * made.machine.is_imagined, *(made.data.notices() if made.data else [])]
    if made.recommended:
        show(settings_view(made, made.recommended))
        notices += made.recommended.warnings
    else:
        notices.append(f"Nothing fits. {made.misfit().next_step}")
    if notices:
        show(notices_view(notices), wrap=False)

"""A plan's options and settings."""

from rich.console import Group
from rich.table import Table
from rich.text import Text

from finetune_engine.plan.options import Option
from finetune_engine.plan.recommend import Plan
from finetune_engine.spec import METHOD_NAMES, STRATEGY_NAMES, Spec
from finetune_engine.units import format_bytes, format_parameters, plural
from finetune_tui.text import literal
from finetune_tui.views.bars import Bar


def option_view(plan: Plan, option: Option) -> Group:
    if option is plan.recommended:
        mark = Text("★ Recommended", "bold green")
    else:
        mark = Text("Fits") if option.fits else Text("Does not fit", "bold red")
    return Group(
        mark,
        Bar(option.memory.total, option.capacity_bytes, "green" if option.fits else "red"),
        Text(f"{format_bytes(option.memory.total)} of {format_bytes(option.capacity_bytes)}"),
        Text(_placement(option.spec), "dim"),
        literal(option.verdict),
    )


def options_view(plan: Plan) -> Table:
    table = Table(expand=True)
    for option in plan.options:
        table.add_column(METHOD_NAMES[option.spec.method], ratio=1)
    table.add_row(*(option_view(plan, option) for option in plan.options))
    return table


def settings_view(plan: Plan, option: Option) -> Table:
    spec, steps = option.spec, plan.steps(option)
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_row("Model", literal(f"{plan.model.name} ({format_parameters(plan.model.parameters)})"))
    length = f"{plural(steps, 'step')} of {plural(spec.batch_size, 'example')}, " if steps else ""
    rank = "" if spec.method == "full" else f", rank {spec.lora.rank}"
    table.add_row("Learning", f"{length}rate {spec.learning_rate:g} ({spec.schedule}){rank}")
    recomputed = ", activation checkpointing" if spec.activation_checkpointing else ""
    budget = f"{spec.micro_batch_tokens:,} tokens at a time"
    table.add_row("Set-up", f"{spec.precision}, {spec.optimizer} AdamW, {budget}{recomputed}")
    return table


def _placement(spec: Spec) -> str:
    name = STRATEGY_NAMES[spec.strategy]
    return name if spec.strategy == "single" else f"{name} on {plural(spec.world_size, 'device')}"

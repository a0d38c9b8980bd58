"""A plan's options and settings."""

from rich.columns import Columns
from rich.console import Group
from rich.table import Table
from rich.text import Text

from finetune_engine.plan.options import Option
from finetune_engine.plan.recommend import Plan
from finetune_engine.util.units import format_bytes, format_parameters, format_time_range, plural
from finetune_tui.text import literal
from finetune_tui.views.bars import Part, StackedBar

_PARTS = {
    "weights": ("blue", "█"),
    "gradients": ("magenta", "▓"),
    "optimizer": ("cyan", "█"),
    "activations": ("green", "▓"),
    "loss": ("yellow", "█"),
    "communication": ("red", "▓"),
    "runtime": ("bright_black", "▒"),
}


def option_view(plan: Plan, option: Option, is_brief: bool = False) -> Group:
    """Two lines, if it `is_brief`."""
    parts = [Part(size, *_PARTS[name]) for name, size in option.memory._asdict().items()]
    table = Table.grid(padding=(0, 1), expand=True)
    table.add_column(width=15, no_wrap=True)
    table.add_column(ratio=1)
    table.add_column(width=9, no_wrap=True, justify="right")
    table.add_column(width=12, no_wrap=True, justify="right")
    time = format_time_range(*option.time_range) if plan.data else ""
    table.add_row(
        Text(option.name, "bold"),
        StackedBar(parts, max(option.capacity_bytes, option.memory.total)),
        format_bytes(option.memory.total),
        time if option.fits else Text("does not fit", "red"),
    )
    goals = Text("★ " * ("best quality" in option.goals) + ", ".join(option.goals) + ": " * bool(option.goals), "green")
    reason = Text.assemble("  ", goals, literal(option.verdict, "dim"), no_wrap=is_brief, overflow="ellipsis")
    return Group(table, reason)


def option_line(plan: Plan, option: Option) -> str:
    if not option.fits:
        return f"{option.name} does not fit. {option.verdict}"
    goals, time = f" ({', '.join(option.goals)})" * bool(option.goals), f", {format_time_range(*option.time_range)}"
    return f"{option.name}{goals}: {format_bytes(option.memory.total)}{time * bool(plan.data)}. {option.verdict}"


def settings_rows(plan: Plan, option: Option) -> list[tuple[str, str]]:
    spec, steps, model, host = option.spec, plan.steps(option), plan.model, option.host
    length = f"{plural(steps, 'step')} of {plural(spec.batch_size, 'example')}, " if steps else ""
    rank = "" if spec.method == "full" else f", rank {spec.lora.rank}"
    layers = spec.checkpointed_layers(model.layers)
    recomputed = f", {plural(layers, 'layer')} recomputed" if layers else ""
    devices = f"{spec.world_size} devices, " * (spec.world_size > 1)
    disk = format_bytes(host.download + host.checkpoints + host.result)
    leaves_cards_idle = option.fits and spec.devices < plan.machine.peers and "devices" in option.choices
    return [
        ("Model", f"{model.name} ({format_parameters(model.parameters)}, licence {model.license or 'not stated'})"),
        ("Learning", f"{length}rate {spec.learning_rate:g} ({spec.schedule}){rank}"),
        ("Set-up", f"{devices}{spec.precision}, {spec.micro_batch_tokens:,} tokens a pass{recomputed}"),
        *([("Devices", option.choices["devices"])] if leaves_cards_idle else []),
        ("Host", f"up to {disk} of disk" + f" and {format_bytes(host.ram)} of RAM" * bool(plan.machine.gpus)),
    ]


def settings_view(plan: Plan, option: Option) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    sizes = [(name, size) for name, size in option.memory._asdict().items() if size]
    legend = [Text.assemble(_PARTS[name][::-1], f" {name} {format_bytes(size)}") for name, size in sizes]
    legend.append(Text(f"of {format_bytes(option.capacity_bytes)}", "dim"))
    table.add_row("Memory", Columns(legend, padding=(0, 2)))
    for name, value in settings_rows(plan, option):
        table.add_row(name, literal(value))
    return table

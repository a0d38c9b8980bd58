"""These views show a plan's options and settings."""

from pathlib import Path

from rich.columns import Columns
from rich.console import Group
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from finetune_engine.contract.presets import EncoderModel, encoder_named
from finetune_engine.contract.tasks import (
    job_for,
)
from finetune_engine.plan.estimates.timing import likely_range
from finetune_engine.plan.recommend import Plan
from finetune_engine.plan.search.options import Option
from finetune_engine.util.units import format_bytes, format_duration, format_parameters, format_time_range, plural
from finetune_tui.text import literal, rows_view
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
"""The colour and the fill character of each part of the memory bar."""
_PART_NAMES = {"weights": "model", "loss": "logits", "runtime": "overhead"}
_PHASE_NAMES = {
    "download": "the download",
    "loading": "loading",
    "checks": "checking the device",
    "replay": "writing general examples",
    "reference": "scoring the replies",
    "search": "trying learning rates",
    "first_evaluation": "testing the base model",
}
_LEAST_SAVING = 0.05
"""The plan with the least memory is a main one only if it saves this share."""


def choice_name(option: Option) -> str:
    """Return an option's name for what it gives. Of several goals that it serves, the first counts."""
    return {"best quality": "★ Best result", "fastest": "Fastest", "least memory": "Least memory"}[option.goals[0]]


def main_options(plan: Plan) -> list[Option]:
    """Return the options that are worth a choice, which are three at most. If nothing fits, return them all."""
    if plan.recommended is None:
        return plan.options
    worthwhile_bytes = plan.recommended.memory.total * (1 - _LEAST_SAVING)
    return [
        option
        for option in plan.options
        if option.goals and (option.goals[0] != "least memory" or option.memory.total <= worthwhile_bytes)
    ]


def option_view(plan: Plan, option: Option, is_brief: bool = False) -> Group:
    """Return an option's peak memory as a bar, above the reason for it. If `is_brief`, that is cut to one line."""
    parts = [Part(size, *_PARTS[name]) for name, size in option.memory._asdict().items()]
    table = Table.grid(padding=(0, 1), expand=True)
    table.add_column(width=29, no_wrap=True)
    table.add_column(ratio=1)
    table.add_column(width=9, no_wrap=True, justify="right")
    table.add_column(width=12, no_wrap=True, justify="right")
    time = format_time_range(*option.time_range) if plan.data else ""
    table.add_row(
        Text.assemble((f"{choice_name(option)} ", "bold"), (option.name, "dim")) if option.goals else option.name,
        StackedBar(parts, max(option.capacity_bytes, option.memory.total)),
        format_bytes(option.memory.total),
        time if option.fits else Text("does not fit", "red"),
    )
    reason = Text.assemble(literal(option.verdict, "dim"), no_wrap=is_brief, overflow="ellipsis")
    return Group(table, Padding.indent(reason, 2))


def option_line(plan: Plan, option: Option) -> str:
    """Return what `option_view` shows, as one plain line."""
    if not option.fits:
        return f"{option.name} does not fit. {option.verdict}"
    name = f"{choice_name(option)} ({option.name})" if option.goals else option.name
    time = f", {format_time_range(*option.time_range)}" if plan.data else ""
    return f"{name}: {format_bytes(option.memory.total)}{time}. {option.verdict}"


def settings_rows(plan: Plan, option: Option) -> list[tuple[str, str]]:
    """Return the name and the text of each line of an option's details."""
    spec = option.spec
    if spec.is_encoder:
        return _encoder_rows(plan, option)
    model = plan.model
    host = option.host
    steps = plan.steps(option)
    length = f"{plural(steps, 'step')} of {plural(spec.batch_size, 'example')}, " if steps else ""
    rank = "" if spec.method == "full" else f", adapter rank {spec.lora.rank}"
    rate = "chosen by trials" if spec.searches_learning_rate else f"{spec.learning_rate:g}"
    replay = f", {spec.replay:.0%} general examples against forgetting" if spec.replay else ""
    dropout = f", {spec.prompt_dropout:.0%} of each text left out against overfitting" if spec.prompt_dropout else ""
    prompt_loss = f", prompt loss weight {spec.prompt_loss_weight:g}" if spec.prompt_loss_weight else ""
    layers = spec.checkpointed_layers(model.layers)
    recomputed = f", {plural(layers, 'layer')} recomputed" if layers else ""
    tokens = max(spec.micro_batch_tokens, plan.workload.smallest_micro_batch)  # A longer example runs alone.
    devices = f"{spec.world_size} devices, " if spec.world_size > 1 else ""
    disk = format_bytes(host.download + host.streamed_layers + host.checkpoints + host.result)
    ram = f" and {format_bytes(host.ram)} of RAM" if plan.machine.gpus else ""
    leaves_gpus_idle = option.fits and spec.devices < plan.machine.matching_gpu_count and "devices" in option.choices
    return [
        ("Model", f"{model.name} ({format_parameters(model.parameters)}, licence {model.license or 'not stated'})"),
        *([("Earlier run", Path(spec.parent).name)] if spec.parent else []),
        ("Learning", f"{length}learning rate {rate}{rank}{replay}{dropout}{prompt_loss}"),
        *([("Time limit", format_duration(60 * spec.time_budget_minutes))] if spec.time_budget_minutes else []),
        *_task_rows(plan, option),
        (
            "Set-up",
            f"{devices}{spec.precision} numbers, up to {tokens:,} tokens at a time{recomputed}",
        ),
        *_savings_rows(plan, option),
        *([("Devices", option.choices["devices"])] if leaves_gpus_idle else []),
        *_kernels_rows(plan, option),
        *([("Start-up", _startup_text(option))] if plan.data else []),
        ("Needs", f"up to {disk} of disk{ram}"),
        ("Export", _exports_text(option)),
    ]


def _encoder_rows(plan: Plan, option: Option) -> list[tuple[str, str]]:
    spec = option.spec
    listed = [encoder_named(name) for name in spec.candidates] or [EncoderModel(name=spec.model)]
    heads, tuned = ([Path(one.name).name for one in listed if getattr(one, use)] for use in ("embeds", "tunes"))
    rows = []
    if spec.method == "head":
        rows.append(("Heads on", ", then with ".join(heads)))
    if tuned and (spec.chooses_method or spec.method != "head"):
        which = f"the largest that fits the time, of {', '.join(tuned)}" if len(tuned) > 1 else tuned[0]
        rows.append(("Fine-tunes", which + ("; only if that may score better" if spec.chooses_method else "")))
    host = option.host
    return [
        *rows,
        *([("Time limit", format_duration(60 * spec.time_budget_minutes))] if spec.time_budget_minutes else []),
        ("Test", "on rows that each candidate has not trained on, beside two baselines"),
        ("Needs", f"up to {format_bytes(host.download + host.checkpoints + host.result)} of disk"),
    ]


def review_rows(plan: Plan, option: Option) -> list[tuple[str, str]]:
    """Return what is learnt, from what, on what and for how long, in plain words."""
    spec = option.spec
    machine = plan.machine.using(spec.devices)
    gpus = (
        f"{len(machine.gpus) * spec.machines} × {machine.gpus[0].name}" if machine.gpus else "this machine's processor"
    )
    on = ("On", f"{gpus}, by {option.name}, in {format_bytes(option.memory.total)} of memory")
    model = "The best of several encoders" if spec.candidates else Path(spec.parent or spec.model).name
    if plan.data is None:
        return [("Model", model), ("From", "no data yet, so the plan can be saved but not started"), on]
    job = job_for(spec.objective, plan.data.task)
    examples = plan.workload.training_examples(spec)
    held_out = plan.workload.held_out_examples(spec)
    kept_back = f"; {held_out:,} more are kept back to test it" if held_out else ""
    return [
        ("Learns", f"{model} learns to {job.about}"),
        ("From", f"{plural(examples, 'example')} in {', '.join(spec.source_names)}{kept_back}"),
        on,
        ("Takes", f"{format_time_range(*option.time_range)}, and goes on if you close this window"),
    ]


def _savings_rows(plan: Plan, option: Option) -> list[tuple[str, str]]:
    spec = option.spec
    streamed = spec.streamed_layers(plan.model.layers)
    parts = {
        f"{streamed} of {plan.model.layers} layers streamed": streamed,
        "activations in RAM": spec.offload_activations,
        f"tiles of {spec.tile_tokens:,} tokens": spec.tile_tokens,
    }
    if not any(parts.values()):
        return []
    text = ", ".join(part for part, is_used in parts.items() if is_used)
    if streamed or spec.offload_activations:
        text += f"; transfers add {option.step_time.transfers / option.step_time.computation:.0%} to the time"
    return [("To fit", text)]


def _startup_text(option: Option) -> str:
    """Return the wait for the first step, and the longest part of it."""
    phases = option.startup._asdict()
    longest = max(phases, key=lambda name: phases[name].seconds)
    return f"about {format_duration(option.startup.seconds)}, and its longest part is {_PHASE_NAMES[longest]}"


def _exports_text(option: Option) -> str:
    exports = {"merged": ("merged, up to", option.host.export), "gguf": ("q4_k_m GGUF,", option.host.gguf_export)}
    return "; ".join(
        f"{name} {format_bytes(size)}, {'fits' if option.exports_fit[kind] else 'does not fit the disk'}"
        for kind, (name, size) in exports.items()
    )


def _task_rows(plan: Plan, option: Option) -> list[tuple[str, str]]:
    spec = option.spec
    objective = spec.objective_info
    if objective.samples_replies:
        replies = f"{spec.group_size} replies to each prompt, of up to {spec.max_reply_tokens:,} tokens"
        return [("Objective", f"{objective.title}, rewarding {spec.reward}; {replies}")]
    if spec.beta is not None:
        return [("Objective", f"{objective.title}, with a beta of {spec.beta:g}")]
    if not spec.task_info.has_one_right_reply:
        return []
    held_out = plan.workload.held_out_examples(spec)
    scored_on = "eval_data" if spec.eval_data else plural(held_out, "held-out example")
    return [("Test", f"its accuracy on {scored_on}")] if spec.has_held_out_data else []


def _kernels_rows(plan: Plan, option: Option) -> list[tuple[str, str]]:
    estimate = option.with_kernels
    if estimate is None or not option.fits:
        return []
    time = f" and {format_time_range(*likely_range(estimate.seconds))}" if plan.data else ""
    return [("At best", f"{format_bytes(estimate.peak_bytes)}{time}, if the faster GPU kernels work here")]


def settings_view(plan: Plan, option: Option) -> Table:
    """Return the legend of an option's memory bar, above its details."""
    legend = []
    for name, size in option.memory._asdict().items():
        if size:
            colour, fill = _PARTS[name]
            legend.append(Text.assemble((fill, colour), f" {_PART_NAMES.get(name, name)} {format_bytes(size)}"))
    legend.append(Text(f"{format_bytes(option.capacity_bytes)} available", "dim"))
    return rows_view([("Memory", Columns(legend, padding=(0, 2))), *settings_rows(plan, option)])

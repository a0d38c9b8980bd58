"""These views show the monitor's figures: progress, trends, devices and sample replies."""

import time

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from finetune_engine.contract.events import Candidate, DeviceMemory, Trial, format_metrics, format_number
from finetune_engine.runs.state import RunState
from finetune_engine.util.units import format_bytes, format_duration, plural
from finetune_tui.text import literal
from finetune_tui.views.bars import Sparkline, bar
from finetune_tui.views.curves import curve_of, latest_metrics
from finetune_tui.views.runs import memory_text, speed_and_eta, steps_done


def progress_view(state: RunState) -> Table:
    total = state.start.total_steps if state.start else 1
    return _line(
        Text("Steps", "bold"), bar(state.step, total, "cyan"), " · ".join([steps_done(state), *speed_and_eta(state)])
    )


def trends_view(state: RunState) -> Table:
    """Return the learning rate and the gradient norm as sparklines, for a terminal with no room for charts."""
    trends = (("Learning rate", "learning_rate", ".1e"), ("Gradient norm", "grad_norm", ".2f"))
    cells: list[RenderableType] = []
    for label, field, format_spec in trends:
        values = curve_of(state.steps, field).values.tolist()
        cells += [Text(label, "bold"), Sparkline(values, max(values, default=0), "blue")]
        cells.append(format(values[-1], format_spec) if values else "")
    return _line(*cells)


def devices_view(state: RunState, is_wide: bool) -> Group:
    """Return a line with each device's memory over time, and a last line on the host and the checkpoint."""
    table = Table.grid(padding=(0, 1), expand=True)
    table.add_column(no_wrap=True, style="bold", max_width=30 if is_wide else 12)
    table.add_column(ratio=1)
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True, justify="right")
    for index, device in enumerate(state.memory):
        history = [reading.devices[index].used_bytes for reading in state.readings if len(reading.devices) > index]
        name = device.name.removeprefix("NVIDIA ")
        if len(state.memory) > 1:
            name = f"{index} {name}"
        table.add_row(
            literal(name),
            Sparkline(history, device.capacity_bytes, "magenta"),
            memory_text(state, device),
            _sensors(device),
        )
    facts = []
    if state.readings and (host := state.readings[-1].host):
        facts.append(f"RAM {format_bytes(host.ram_used_bytes)} of {format_bytes(host.ram_total_bytes)}")
        facts.append(f"disk {format_bytes(host.disk_free_bytes)} free")
    if saved := state.checkpoint:
        age = f", {format_duration(max(0, time.time() - saved.time))} ago" if state.status == "running" else ""
        facts.append(f"saved step {saved.step:,}{age}")
    elif state.status == "running":
        facts.append("no checkpoint yet")
    return Group(table, Text(" · ".join(facts), "dim", no_wrap=True, overflow="ellipsis"))


def metrics_view(state: RunState) -> Text:
    """Return the objective's own figures, such as the margin of a preference or the length of sampled replies."""
    return Text.assemble(
        ("Held out " if state.last_eval else "This step ", "bold"), format_metrics(latest_metrics(state))
    )


def kernels_view(names: list[str]) -> Text:
    """Return the optimisations in use. The raced kernels, which are the last to be chosen and vary most, come first."""
    return Text.assemble(("Speed-ups ", "bold"), literal(", ".join(reversed(names)) or "none", "dim"))


def samples_view(state: RunState) -> RenderableType:
    """Return the latest replies to held-out prompts, beside their references."""
    if not state.samples:
        return Text("Held-out prompts are answered here at each evaluation.", "dim")
    table = Table(
        "Prompt", f"Reply at step {state.samples[0].step:,}", "Reference", box=None, expand=True, pad_edge=False
    )
    for column in table.columns:
        column.ratio = 1
        column.overflow = "fold"
    for sample in state.samples:
        if not sample.stopped:
            reply = literal(f"{sample.reply}…")
        elif sample.reply.strip() == sample.reference.strip():
            reply = literal(f"✓ {sample.reply}", "green")
        else:
            reply = literal(sample.reply)
        if sample.reward is not None:
            reply.append(f"  reward {sample.reward:.3g}", "bold")
        table.add_row(literal(sample.prompt, "dim"), reply, literal(sample.reference, "dim"))
    return table


def trials_view(trials: list[Trial]) -> Table:
    """Return each candidate rate's loss in each round. A rate that was dropped has none in the later one."""
    lengths = sorted({trial.steps for trial in trials})
    table = Table(
        "Learning rate", *(f"Loss after {plural(steps, 'step')}" for steps in lengths), box=None, pad_edge=False
    )
    for rate in sorted({trial.learning_rate for trial in trials}):
        losses = {trial.steps: format_number(trial.loss) for trial in trials if trial.learning_rate == rate}
        table.add_row(f"{rate:g}", *(losses.get(steps, "") for steps in lengths))
    return table


def candidates_view(candidates: list[Candidate]) -> Table:
    """Return each candidate's score and time. A star marks the one that is the run's result."""
    best = next((one for one in reversed(candidates) if one.is_best), None)
    table = Table("", "Model", "Method", "Score", "Time", box=None, pad_edge=False)
    for column in table.columns[2:]:
        column.no_wrap = True
    for one in candidates:
        cells = ("★" * (one is best), one.name, one.method, one.score_text, format_duration(one.seconds))
        table.add_row(*map(literal, cells), style="bold" if one is best else "")
    return table


def _sensors(device: DeviceMemory) -> str:
    readings = ((device.utilisation, "{:.0%} busy"), (device.celsius, "{:.0f}°C"), (device.watts, "{:.0f}W"))
    return " ".join(format_spec.format(value) for value, format_spec in readings if value is not None)


def _line(*cells: RenderableType) -> Table:
    """Return one row of cells, which come in threes: a label, a bar that stretches, and figures."""
    table = Table.grid(padding=(0, 1), expand=True)
    for index in range(len(cells)):
        table.add_column(no_wrap=True, ratio=1 if index % 3 == 1 else None)
    table.add_row(*cells)
    return table

"""These short texts describe the state of a run."""

from rich.text import Text

from finetune_engine.contract.events import DeviceMemory, format_mfu
from finetune_engine.runs.state import RunState, Status
from finetune_engine.util.units import format_bytes, format_duration

_COLOURS: dict[Status, str] = {
    "ready": "cyan",
    "running": "cyan",
    "finished": "green",
    "stopped": "yellow",
    "failed": "red",
    "dead": "red",
}


def status_view(state: RunState) -> Text:
    if state.status == "finished" and state.outcome and state.outcome.warning:
        return Text("got worse", "bold red")
    return Text(state.status, f"bold {_COLOURS[state.status]}")


def steps_done(state: RunState) -> str:
    """Return the progress, such as "320/500", or nothing before training has begun."""
    return f"{state.step:,}/{state.start.total_steps:,}" if state.start else ""


def score_text(state: RunState) -> str:
    """Return the run's score in its latest `compare` or `eval`, or nothing if it has had neither."""
    return score.describe() if (score := state.score) else ""


def speed_and_eta(state: RunState) -> list[str]:
    """Return the speed, the share of the GPUs' peak and the time left, as far as they are known."""
    figures = []
    if speed := state.tokens_per_second:
        figures.append(f"{speed:,.0f} tokens/s")
    if state.mfu is not None:
        figures.append(format_mfu(state.mfu))
    if seconds := state.seconds_left:
        figures.append(f"{format_duration(seconds)} left")
    return figures


def memory_text(state: RunState, device: DeviceMemory) -> str:
    """Return a device's used and total memory, with the peak that was planned or measured."""
    used = f"{format_bytes(device.used_bytes)} of {format_bytes(device.capacity_bytes)}"
    if state.forecast is None:
        return used
    label = "measured peak" if state.forecast.is_measured else "planned"
    return f"{used}, {label} {format_bytes(state.forecast.peak_bytes)}"

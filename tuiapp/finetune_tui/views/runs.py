"""The state of a run."""

from rich.text import Text

from finetune_engine.contract.events import DeviceMemory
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
    return Text(state.status, f"bold {_COLOURS[state.status]}")


def steps_done(state: RunState) -> str:
    return f"{state.step:,}/{state.start.total_steps:,}" if state.start else ""


def pace(state: RunState) -> list[str]:
    speed, left = state.tokens_per_second, state.seconds_left
    return ([f"{speed:,.0f} tokens/s"] if speed else []) + ([f"{format_duration(left)} left"] if left else [])


def memory_text(state: RunState, device: DeviceMemory) -> str:
    used = f"{format_bytes(device.used_bytes)} of {format_bytes(device.capacity_bytes)}"
    if state.forecast is None:
        return used
    label = "measured peak" if state.forecast.is_measured else "planned"
    return f"{used}, {label} {format_bytes(state.forecast.peak_bytes)}"

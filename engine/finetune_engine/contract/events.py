"""Defines the events that a run logs, one JSON object a line. A number that is not finite is written as null."""

import contextlib
import math
import os
import re
import time
from pathlib import Path, PurePath
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from finetune_engine.contract.errors import FinetuneError
from finetune_engine.contract.score_labels import SCORE_LABELS
from finetune_engine.util.units import format_bytes, format_duration, format_parameters, plural


class _Event(BaseModel):
    # Unknown fields are ignored, so that a later release may add some.
    model_config = ConfigDict(frozen=True)

    type: str
    time: float = Field(default_factory=time.time)


class Phase(_Event):
    """Says what the engine is busy with, and how far along it is where that is known."""

    type: Literal["phase"] = "phase"
    name: str
    fraction: float | None = None
    is_launch: bool = False


class Forecast(_Event):
    """Predicts a step's time, and the highest peak memory of any device as `memory` and `end` measure it.

    The planner's estimates come first. What the start-up dry run measures then replaces them.
    """

    type: Literal["forecast"] = "forecast"
    peak_bytes: int
    capacity_bytes: int
    step_seconds: float | None = None
    is_measured: bool = False


class Kernels(_Event):
    """Names the optimisations that the forward and backward passes use from now on."""

    type: Literal["kernels"] = "kernels"
    names: list[str]


class Start(_Event):
    """Set-up is over and the steps after `step` are about to run."""

    type: Literal["start"] = "start"
    step: int
    total_steps: int
    train_examples: int
    eval_examples: int
    trainable_parameters: int


class Trial(_Event):
    """Reports one of the short runs that choose the learning rate."""

    type: Literal["trial"] = "trial"
    learning_rate: float
    """The rate for the whole run that this trial stands for."""
    trial_rate: float
    """The rate that it ran at, which is higher, as a shorter run needs."""
    steps: int
    loss: float | None
    """The loss on examples that it did not train on."""


class Candidate(_Event):
    """Reports one of the models that an encoder run has tried."""

    type: Literal["candidate"] = "candidate"
    model: str
    """Encoders whose features are joined have " + " between their names."""
    method: str
    metric: str
    score: float
    rows: int
    """The score is of this many rows, none of which was answered by a model that had trained on it."""
    seconds: float
    is_best: bool
    """Whether it has become the run's result."""

    @property
    def name(self) -> str:
        return " + ".join(PurePath(model).name for model in self.model.split(" + "))

    @property
    def score_text(self) -> str:
        label, style = SCORE_LABELS[self.metric]
        return f"{label} {self.score:{style}}"


class Step(_Event):
    """Reports one optimizer step. Its `grad_norm` is None if the step was skipped."""

    type: Literal["step"] = "step"
    step: int
    loss: float | None
    learning_rate: float
    grad_norm: float | None
    tokens: int
    seconds: float = 0
    mfu: float | None = None
    """The model FLOPs utilisation, from 0 to 1. It is None on a CPU, and on a GPU whose peak is not known."""
    metrics: dict[str, float] = {}
    """The objective's own figures, by their names in `METRIC_LABELS`."""


class DeviceMemory(BaseModel):
    """Holds one reading of a device's memory and sensors."""

    name: str
    used_bytes: int
    capacity_bytes: int
    utilisation: float | None = None
    celsius: float | None = None
    watts: float | None = None


class HostUse(BaseModel):
    """Holds one reading of the host's RAM and disk."""

    ram_used_bytes: int
    ram_total_bytes: int
    disk_free_bytes: int


class Memory(_Event):
    """Reports the present use of each device and of the host."""

    type: Literal["memory"] = "memory"
    devices: list[DeviceMemory]
    host: HostUse | None = None


class Eval(_Event):
    """Reports the held-out loss after a step, and the accuracy if the task has one."""

    type: Literal["eval"] = "eval"
    step: int
    loss: float | None
    accuracy: float | None = None
    """For classification and extraction, the share of examples whose greedy reply has just the reference's tokens."""
    source_losses: dict[str, float | None] = {}
    """Where the data has several sources, the loss on each one's held-out examples."""
    metrics: dict[str, float] = {}
    """As in a step. GRPO has only these, and no loss."""


class Sample(_Event):
    """Reports the model's reply to a held-out prompt during an evaluation."""

    type: Literal["sample"] = "sample"
    step: int
    prompt: str
    reference: str
    reply: str
    stopped: bool
    reward: float | None = None


class Checkpoint(_Event):
    """Reports that a checkpoint is completely written."""

    type: Literal["checkpoint"] = "checkpoint"
    step: int
    path: str


class Notice(_Event):
    """Tells the user something that does not stop the run."""

    type: Literal["notice"] = "notice"
    message: str


class Error(_Event):
    """Reports why the run fails."""

    type: Literal["error"] = "error"
    title: str
    cause: str
    next_step: str

    @classmethod
    def of(cls, error: FinetuneError) -> Self:
        return cls(title=error.title, cause=error.cause, next_step=error.next_step)

    def as_exception(self) -> FinetuneError:
        return FinetuneError(self.title, self.cause, self.next_step)


class Outcome(_Event):
    """Says which step's weights a finished run has for its result."""

    type: Literal["outcome"] = "outcome"
    step: int
    warning: str | None = None
    """If the run ended worse than it began, this says so, with the likely cause."""


class End(_Event):
    """Reports how a launch ended. A resume may add more events after it."""

    type: Literal["end"] = "end"
    status: Literal["finished", "stopped", "failed"]
    peak_bytes: int | None = None


Event = (
    Phase
    | Forecast
    | Kernels
    | Trial
    | Candidate
    | Start
    | Step
    | Memory
    | Eval
    | Sample
    | Checkpoint
    | Notice
    | Error
    | Outcome
    | End
)
METRIC_LABELS = {
    "preference_accuracy": ("preference accuracy", ".0%"),
    "preference_margin": ("margin", ".2f"),
    "reward": ("reward", ".3g"),
    "reply_tokens": ("reply tokens", ".0f"),
    "cut_off": ("cut off", ".0%"),
    **{name: SCORE_LABELS[name] for name in ("macro_f1", "spearman", "span_f1")},
}
"""The name and the number format of each figure that an objective may report."""
_ADAPTER: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="type")])
_CHUNK_BYTES = 2**20
_MAX_BYTES_READ_IN_FULL = 2**22
_SKIPPED_STEP = b'"grad_norm":null'
_ROUTINE = re.compile(rb'"type": ?"(?:step|memory|phase|sample)"')


def format_number(value: float | None) -> str:
    return f"{value:.4f}" if value is not None and math.isfinite(value) else "not finite"


def format_metrics(metrics: dict[str, float]) -> str:
    labels = METRIC_LABELS.items()
    return ", ".join(f"{label} {metrics[name]:{style}}" for name, (label, style) in labels if name in metrics)


def format_mfu(share: float) -> str:
    return f"{share:.0%} of GPU peak"


def describe(event: Event) -> str | None:
    """Return an event as a line for people to read, or None if it is not worth one."""
    match event:
        case Phase():
            return event.name + ("" if event.fraction is None else f" {event.fraction:.0%}")
        case Forecast(is_measured=True, step_seconds=float(seconds)):
            return f"The dry run peaked at {format_bytes(event.peak_bytes)}, and a step takes about {seconds:.2g} s"
        case Kernels():
            return f"Kernels: {', '.join(event.names) or 'none'}"
        case Trial():
            trial = f"{plural(event.steps, 'step')} at {event.trial_rate:.2g}"
            return f"Trial for the learning rate {event.learning_rate:.2g} ({trial}): loss {format_number(event.loss)}"
        case Candidate():
            outcome = f"{event.score_text} on {plural(event.rows, 'row')}, in {format_duration(event.seconds)}"
            return f"Tried {event.name} ({event.method}): {outcome}{'; the best so far' * event.is_best}"
        case Start():
            return (
                f"Training {format_parameters(event.trainable_parameters)} parameters on "
                f"{plural(event.train_examples, 'example')} ({event.eval_examples:,} held out), "
                f"steps {event.step + 1:,} to {event.total_steps:,}"
            )
        case Step():
            numbers = f"loss {format_number(event.loss)}  grad norm {format_number(event.grad_norm)}"
            share = "" if event.mfu is None else f"  {format_mfu(event.mfu)}"
            metrics = f"  {format_metrics(event.metrics)}" if event.metrics else ""
            return f"Step {event.step}  {numbers}  lr {event.learning_rate:.2e}{share}{metrics}"
        case Eval(metrics={"reply_tokens": _}):
            return f"Held out at step {event.step}: {format_metrics(event.metrics)}"
        case Eval():
            accuracy = "" if event.accuracy is None else f", accuracy {event.accuracy:.1%}"
            sources = ", ".join(f"{name} {format_number(loss)}" for name, loss in event.source_losses.items())
            by_source = f" ({sources})" if sources else ""
            metrics = f", {format_metrics(event.metrics)}" if event.metrics else ""
            return f"Held-out loss at step {event.step}: {format_number(event.loss)}{by_source}{accuracy}{metrics}"
        case Checkpoint():
            return f"Saved {event.path}"
        case Notice():
            return f"Notice: {event.message}"
        case End():
            peak = f", with a peak of {format_bytes(event.peak_bytes)}" if event.peak_bytes else ""
            return f"The run {event.status}{peak}"
    return None


def append_event(path: Path, event: Event) -> None:
    with path.open("a+b", buffering=0) as file:
        # A killed writer may have left half a line, which must not swallow this one.
        size = file.seek(0, os.SEEK_END)
        is_torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        separator = b"\n" if is_torn else b""
        file.write(separator + event.model_dump_json().encode() + b"\n")


class EventReader:
    """Follows an event file. Unknown types and damaged lines are skipped; an unfinished line waits for its end."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self._path = path
        self._offset = offset

    @classmethod
    def from_now(cls, path: Path) -> Self:
        """Return a reader that skips the events which are already in the file."""
        return cls(path, path.stat().st_size if path.exists() else 0)

    def read(self) -> list[Event]:
        """Return the events written since the last call.

        A long backlog is downsampled: of its routine events, only an even sample and the latest are returned.
        """
        if not self._path.exists():
            return []
        events = []
        with self._path.open("rb") as file:
            end = file.seek(0, os.SEEK_END)
            # The stride is odd, so that it samples both of two event types that alternate.
            stride = (end - file.seek(self._offset)) // _MAX_BYTES_READ_IN_FULL * 2 + 1
            while self._offset < end and (chunk := file.read(_CHUNK_BYTES) + file.readline()):
                complete_lines = chunk[: chunk.rfind(b"\n") + 1]
                self._offset += len(complete_lines)
                lines = complete_lines.split(b"\n")[:-1]
                if stride > 1 and self._offset < end - _CHUNK_BYTES:
                    lines = _downsample(complete_lines, lines, stride)
                for line in lines:
                    with contextlib.suppress(ValidationError):
                        events.append(_ADAPTER.validate_json(line))
                if len(complete_lines) < len(chunk):
                    break
        return events


def since_the_users_launch(path: Path) -> list[Event]:
    """Return the events of the present `train` or `resume`, over all the launches that its supervisor has made."""
    latest: list[Event] = []
    for event in EventReader(path).read():
        # The planner's forecast precedes each of the user's launches.
        if isinstance(event, End) or (isinstance(event, Forecast) and not event.is_measured):
            latest = []
        else:
            latest.append(event)
    return latest


def _downsample(complete_lines: bytes, lines: list[bytes], stride: int) -> list[bytes]:
    """Keep every `stride`th line, and also each line that is not routine or that reports a skipped step."""
    # Most chunks hold only ordinary steps and memory readings, which counting finds far faster than a regex.
    routine_count = complete_lines.count(b'{"type":"step"') + complete_lines.count(b'{"type":"memory"')
    if routine_count == len(lines) and _SKIPPED_STEP not in complete_lines:
        return lines[::stride]
    return [
        line
        for index, line in enumerate(lines)
        if index % stride == 0 or not _ROUTINE.search(line) or _SKIPPED_STEP in line
    ]

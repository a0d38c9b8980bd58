"""Builds a run's present state from its event log. Watching, reattaching and replaying all use it."""

import itertools
import os
import time
from collections import deque
from collections.abc import Iterator
from typing import Literal, Self, TypeVar

from pydantic import JsonValue

from finetune_engine.contract import events
from finetune_engine.contract.comparison import RunScore
from finetune_engine.contract.errors import BadResultError, FinetuneError
from finetune_engine.contract.kernel_faults import KernelsAtWork
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.util.units import format_duration

Status = Literal["ready", "running", "finished", "stopped", "failed", "dead"]
Value = TypeVar("Value")

_POLL_SECONDS = 0.2
_RECENT_STEPS = 20
_MAX_POINTS = 4096
_MAX_NOTICES = 200
_MAX_READINGS = 240


class RunState:
    """Holds what is known of a run so far.

    Its size is bounded however long the run is: older steps are downsampled, and the latest are all kept.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._reader = events.EventReader(folder.events_file)
        self._live = False
        self._launched = False
        self._last_heard = 0.0
        self._skipped: deque[int] = deque(maxlen=_MAX_POINTS)
        self.phase: events.Phase | None = None
        self.forecast: events.Forecast | None = None
        self.kernels: list[str] | None = None
        """The optimisations in use, or None until this launch has chosen them."""
        self.trials: list[events.Trial] = []
        self.candidates: list[events.Candidate] = []
        self.start: events.Start | None = None
        self.steps: dict[int, events.Step] = {}
        self.evals: dict[int, events.Eval] = {}
        self.samples: list[events.Sample] = []
        """The samples of the last evaluation that has any. They stay while the next ones are written."""
        self._next_samples: list[events.Sample] = []
        self.readings: deque[events.Memory] = deque(maxlen=_MAX_READINGS)
        self.checkpoint: events.Checkpoint | None = None
        self.notices: list[str] = []
        self.error: events.Error | None = None
        self.outcome: events.Outcome | None = None
        self.end: events.End | None = None

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        state = cls(folder)
        state.refresh()
        return state

    def refresh(self) -> list[events.Event]:
        """Take in what has happened since the last call, and return it."""
        # The lock is checked first, since an engine that has released it has written all of its events.
        self._live = self.folder.is_live()
        new = self._reader.read()
        for event in new:
            self._apply(event)
        self.steps = _downsampled(self.steps)
        self.evals = _downsampled(self.evals)
        self.notices = self.notices[-_MAX_NOTICES:]
        return new

    def follow(self) -> Iterator[events.Event]:
        """Yield each new event, until the run is no longer running."""
        yield from self.refresh()
        while self._live:
            time.sleep(_POLL_SECONDS)
            yield from self.refresh()

    def wait(self) -> None:
        for _ in self.follow():
            pass

    @property
    def status(self) -> Status:
        if self._live:
            return "running"
        if self.end:
            return self.end.status
        return "dead" if self._launched else "ready"

    @property
    def last_step(self) -> events.Step | None:
        return next(reversed(self.steps.values()), None)

    @property
    def step(self) -> int:
        return self.last_step.step if self.last_step else 0

    @property
    def has_held_out(self) -> bool:
        """Whether `eval` needs no data. An encoder run has validated its own rows."""
        return bool(self.candidates or (self.start and self.start.eval_examples))

    @property
    def skipped_steps(self) -> int:
        return len(self._skipped)

    @property
    def last_eval(self) -> events.Eval | None:
        return next(reversed(self.evals.values()), None)

    @property
    def score(self) -> RunScore | None:
        """Return the score of the run's result in its latest `compare` or `eval`."""
        return RunScore.saved_in(self.folder)

    @property
    def memory(self) -> list[events.DeviceMemory]:
        return self.readings[-1].devices if self.readings else []

    @property
    def tokens_per_second(self) -> float | None:
        recent = self._recent_steps()
        seconds = sum(step.seconds for step in recent)
        return sum(step.tokens for step in recent) / seconds if seconds else None

    @property
    def mfu(self) -> float | None:
        """Return the model FLOPs utilisation of the latest steps together, if they report one."""
        recent = self._recent_steps()
        seconds = sum(step.seconds for step in recent if step.mfu is not None)
        return sum(step.mfu * step.seconds for step in recent if step.mfu is not None) / seconds if seconds else None

    @property
    def seconds_left(self) -> float | None:
        """Return the time that the remaining steps take, from the latest steps or else from the forecast."""
        if not (self._live and self.start):
            return None
        if recent := self._recent_steps():
            return (self.start.total_steps - recent[0].step) * sum(step.seconds for step in recent) / len(recent)
        step_seconds = self.forecast and self.forecast.step_seconds
        return (self.start.total_steps - self.start.step) * step_seconds if step_seconds else None

    @property
    def silence_notice(self) -> str | None:
        """Return a notice if a live engine has reported nothing for far longer than a step takes."""
        usual = max((step.seconds for step in self._recent_steps()), default=0)
        quiet = time.time() - self._last_heard
        limit = float(os.environ.get("FINETUNE_SILENCE_SECONDS", 180))
        if not (self._live and self._last_heard) or self.end or quiet < max(limit, 10 * usual):
            return None
        if (at_work := KernelsAtWork.read(self.folder.kernels_marker)) and at_work.is_trial:
            return None  # A build takes minutes, and the engine ends a trial that hangs by itself.
        return (
            f"The engine has been silent for {format_duration(quiet)}. If the log shows no reason, end it with "
            f"`finetune-tui stop {self.folder.path} --force`, and resume."
        )

    def failure(self) -> FinetuneError | None:
        """Return the error that ended the run, or None if it has not failed."""
        if self.status == "dead" and not self.error:
            next_step = f"Continue from its last checkpoint with `finetune-tui resume {self.folder.path}`."
            return FinetuneError("The run died", "Its processes are gone, and it recorded no end.", next_step)
        if self.status not in ("failed", "dead"):
            return None
        unexplained = FinetuneError("The run failed", "It gave no cause.", f"Read {self.folder.log_file}.")
        return self.error.as_exception() if self.error else unexplained

    def bad_result(self) -> BadResultError | None:
        """Return the error for a run that has finished worse than it began, which must not pass for a success."""
        if not (self.status == "finished" and self.outcome and self.outcome.warning):
            return None
        kept = f"{self.folder.path} is kept, and its result has the weights of step {self.outcome.step:,}."
        return BadResultError("Training did not help", self.outcome.warning, kept, self.as_json())

    def as_json(self) -> dict[str, JsonValue]:
        return {
            "run": str(self.folder.path),
            "status": self.status,
            "step": self.step,
            "total_steps": self.start.total_steps if self.start else None,
            "skipped_steps": self.skipped_steps,
            "loss": self.last_step.loss if self.last_step else None,
            "eval_loss": self.last_eval.loss if self.last_eval else None,
            "eval_metrics": {**self.last_eval.metrics} if self.last_eval else {},
            "peak_bytes": self.end.peak_bytes if self.end else None,
            "kernels": None if self.kernels is None else [*self.kernels],
            "mfu": self.mfu,
            "trials": [trial.model_dump(exclude={"type", "time"}) for trial in self.trials],
            "candidates": [one.model_dump(exclude={"type", "time"}) for one in self.candidates],
            "result_step": self.outcome.step if self.outcome else None,
            "warning": self.outcome.warning if self.outcome else None,
        }

    def _recent_steps(self) -> list[events.Step]:
        return list(itertools.islice(reversed(self.steps.values()), _RECENT_STEPS))

    def _apply(self, event: events.Event) -> None:
        if not isinstance(event, events.Notice):  # The supervisor gives notices too.
            self._last_heard = event.time
        match event:
            case events.Phase():
                if event.is_launch:
                    self.kernels = None
                    self.error = None
                if self.end:  # Before an end, a rank may still report after another has failed.
                    self.error = None
                    self.end = None
                self.phase = event
                self._launched = True
            case events.Forecast():
                self.forecast = event
            case events.Kernels():
                self.kernels = event.names
            case events.Trial():  # A search that was interrupted starts again.
                own = (event.learning_rate, event.steps)
                self.trials = [*(trial for trial in self.trials if (trial.learning_rate, trial.steps) != own), event]
            case events.Candidate():  # A resume may try one again.
                others = [one for one in self.candidates if (one.model, one.method) != (event.model, event.method)]
                self.candidates = [*others, event]
            case events.Outcome():
                self.outcome = event
            case events.Start():
                # Steps past the checkpoint that a resume starts from are about to be done again.
                self.steps = {step: point for step, point in self.steps.items() if step <= event.step}
                self.evals = {step: point for step, point in self.evals.items() if step <= event.step}
                self._skipped = deque((step for step in self._skipped if step <= event.step), _MAX_POINTS)
                self.start = event
                self.phase = None
                self.error = None
                self.end = None
                self._launched = True
            case events.Step():
                self.steps[event.step] = event
                self.phase = None
                self._launched = True
                if event.grad_norm is None:
                    self._skipped.append(event.step)
            case events.Eval():
                self.evals[event.step] = event
                self.phase = None
                self._next_samples = []
            case events.Sample():
                self.samples = self._next_samples
                self.samples.append(event)
            case events.Memory():
                self.readings.append(event)
            case events.Checkpoint():
                self.checkpoint = event
                self.phase = None
            case events.Notice():
                self.notices.append(event.message)
            case events.Error():
                self.error = self.error or event  # Later ones are other ranks' echoes of it.
            case events.End():
                self.end = event
                self.phase = None


def _downsampled(points: dict[int, Value]) -> dict[int, Value]:
    """Return the first point of each of many equal intervals of steps, and all of the latest points."""
    if len(points) <= _MAX_POINTS:
        return points
    steps = list(points)
    interval = max(1, 2 * steps[-1] // _MAX_POINTS)
    first_of_interval = {step // interval: step for step in reversed(steps)}
    return {step: points[step] for step in sorted({*first_of_interval.values(), *steps[-_RECENT_STEPS:]})}

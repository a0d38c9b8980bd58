"""A run's events folded into its present state. Watching, reattaching and replaying are all this."""

import itertools
from typing import Any, Literal, Self

from finetune_engine import events
from finetune_engine.errors import FinetuneError
from finetune_engine.folder import RunFolder

Status = Literal["ready", "running", "finished", "stopped", "failed", "dead"]

_RECENT_STEPS = 20


class RunState:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._reader = events.EventReader(folder.events_file)
        self._live = False
        self._launched = False
        self.phase: events.Phase | None = None
        self.start: events.Start | None = None
        self.steps: dict[int, events.Step] = {}
        self.evals: dict[int, events.Eval] = {}
        self.memory: list[events.DeviceMemory] = []
        self.notices: list[str] = []
        self.error: events.Error | None = None
        self.end: events.End | None = None

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        state = cls(folder)
        state.refresh()
        return state

    def refresh(self) -> list[events.Event]:
        """Take in what has happened since the last call, and return it."""
        # Asked first: an engine that has let go by now has written all of its events.
        self._live = self.folder.is_live()
        new = self._reader.read()
        for event in new:
            self._apply(event)
        return new

    @property
    def status(self) -> Status:
        if self._live:
            return "running"
        return self.end.status if self.end else "dead" if self._launched else "ready"

    @property
    def last_step(self) -> events.Step | None:
        return next(reversed(self.steps.values()), None)

    @property
    def step(self) -> int:
        return self.last_step.step if self.last_step else 0

    @property
    def last_eval(self) -> events.Eval | None:
        return next(reversed(self.evals.values()), None)

    @property
    def tokens_per_second(self) -> float | None:
        recent = self._recent()
        seconds = sum(step.seconds for step in recent)
        return sum(step.tokens for step in recent) / seconds if seconds else None

    @property
    def seconds_left(self) -> float | None:
        if not (self._live and self.start and (recent := self._recent())):
            return None
        return (self.start.total_steps - recent[0].step) * sum(step.seconds for step in recent) / len(recent)

    def failure(self) -> FinetuneError | None:
        if self.status == "dead" and not self.error:
            next_step = f"Continue from its last checkpoint with `finetune-tui resume {self.folder.path}`."
            return FinetuneError("The run died", "Its processes are gone, and it recorded no end.", next_step)
        if self.status not in ("failed", "dead"):
            return None
        unexplained = FinetuneError("The run failed", "It gave no cause.", f"Read {self.folder.log_file}.")
        return self.error.as_exception() if self.error else unexplained

    def as_json(self) -> dict[str, Any]:
        return {
            "run": str(self.folder.path),
            "status": self.status,
            "step": self.step,
            "total_steps": self.start.total_steps if self.start else None,
            "loss": self.last_step.loss if self.last_step else None,
            "eval_loss": self.last_eval.loss if self.last_eval else None,
            "peak_bytes": self.end.peak_bytes if self.end else None,
        }

    def _recent(self) -> list[events.Step]:
        return list(itertools.islice(reversed(self.steps.values()), _RECENT_STEPS))

    def _apply(self, event: events.Event) -> None:
        match event:
            case events.Phase():
                if self.end:  # A new launch. Before an end, a rank may still report after another has failed.
                    self.error = self.end = None
                self.phase, self._launched = event, True
            case events.Start():
                # Steps past the checkpoint that a resume starts from are about to be done again.
                self.steps = {number: step for number, step in self.steps.items() if number <= event.step}
                self.evals = {number: result for number, result in self.evals.items() if number <= event.step}
                self.start, self.phase, self.error = event, None, None
            case events.Step():
                self.steps[event.step], self.phase = event, None
            case events.Eval():
                self.evals[event.step], self.phase = event, None
            case events.Memory():
                self.memory = event.devices
            case events.Notice():
                self.notices.append(event.message)
            case events.Error():
                self.error = self.error or event  # Later ones are other ranks' echoes of it.
            case events.End():
                self.end, self.phase = event, None

"""One method and strategy, at its best settings for a box."""

import bisect
from dataclasses import dataclass
from typing import Any, Literal

from finetune_engine.errors import InputError, RamError
from finetune_engine.hardware import Box
from finetune_engine.plan import timing
from finetune_engine.plan.cautions import cautions, obstacle
from finetune_engine.plan.learning import Choices
from finetune_engine.plan.memory import MemoryEstimate, estimate_memory
from finetune_engine.plan.numerics import choose_numerics
from finetune_engine.plan.placement import choose_placement
from finetune_engine.plan.storage import HostNeeds, disk_room, estimate_host
from finetune_engine.plan.workload import Workload
from finetune_engine.reports import ModelFacts
from finetune_engine.spec import METHOD_NAMES, STRATEGY_NAMES, Spec, Strategy
from finetune_engine.units import format_bytes

Goal = Literal["best quality", "fastest", "least memory"]

USABLE_SHARE = 0.92
"""The rest is headroom for the estimate's own error."""
_GPU_BUDGETS = (8192, 4096, 2048, 1024, 512)
_CPU_BUDGET = 448
"""The tokens that keep a CPU busy."""
_WORTHWHILE_SPEED_UP = 1.03


@dataclass(frozen=True)
class Option:
    spec: Spec
    choices: dict[str, str]
    """The reason for each key that the planner chose."""
    memory: MemoryEstimate
    capacity_bytes: int
    host: HostNeeds
    seconds: float
    """Of the whole run; with no data, of an assumed one."""
    frugality: int
    warnings: list[str]
    refusal: InputError | None
    verdict: str = ""
    goals: tuple[Goal, ...] = ()

    @property
    def fits(self) -> bool:
        return self.refusal is None and self.memory.total <= self.capacity_bytes * USABLE_SHARE

    @property
    def name(self) -> str:
        spec = self.spec
        return METHOD_NAMES[spec.method] + ("" if spec.strategy == "single" else f" + {STRATEGY_NAMES[spec.strategy]}")

    @property
    def time_range(self) -> tuple[float, float]:
        return self.seconds * timing.RANGE[0], self.seconds * timing.RANGE[1]

    @property
    def shortfall(self) -> str:
        has_room = self.memory.total <= self.capacity_bytes * USABLE_SHARE
        if self.refusal and (has_room or not isinstance(self.refusal, RamError)):
            return self.refusal.cause
        each = " a device" * (self.spec.world_size > 1)
        tight = ", which leaves no headroom" * (self.memory.total <= self.capacity_bytes)
        return f"Needs {format_bytes(self.memory.total)}{each}, has {format_bytes(self.capacity_bytes)}{tight}."

    def as_json(self, has_data: bool) -> dict[str, Any]:
        settings = self.spec.by_key()
        spread = [self.choices["strategy"]] if self.fits and "strategy" in self.choices else []
        return {key: settings[key] for key in ("method", "strategy", "devices", "precision", "optimizer")} | {
            "fits": self.fits,
            "peak_bytes": self.memory.total,
            "capacity_bytes": self.capacity_bytes,
            "reasons": [self.verdict, *spread, *self.warnings],
            "goals": self.goals,
            "seconds": self.time_range if has_data else None,
            "memory": self.memory._asdict(),
            "host": self.host._asdict(),
            "settings": settings,
            "choices": self.choices,
        }


@dataclass(frozen=True)
class Search:
    """Over what changes only time and memory. `learning` has all else filled in."""

    learning: Choices
    strategy: Strategy
    box: Box
    model: ModelFacts
    workload: Workload

    def best(self) -> Option:
        """The most exact settings that fit, and of those the fastest; or, where none do, the smallest."""
        for frugality in (0, 1, 2) if self.learning.spec.method == "full" else (0,):
            best: tuple[float, int, int] | None = None
            for budget in reversed(self._budgets()):
                if (found := self._fewest_recomputed(frugality, budget)) is None:
                    continue
                if best is None or found[0] * _WORTHWHILE_SPEED_UP < best[0] or not (self.box.gpus or found[1]):
                    best = (found[0], budget, found[1])
            if best and (option := self._option(frugality, *best[1:])).fits:
                return option
        return self.smallest()

    def smallest(self) -> Option:
        tried = [self._option(2, self._budgets()[-1], layers) for layers in (self.model.layers, 0)]
        return min(tried, key=lambda option: option.memory.total)

    def _budgets(self) -> tuple[int, ...]:
        if "micro_batch_tokens" in self.learning.spec.set_by_user:
            return (self.learning.spec.micro_batch_tokens,)
        if self.box.gpus:
            return _GPU_BUDGETS
        # More tokens are only worth it to hold a whole step, or several examples beside a long shared opening.
        shared = self.workload.shared_fraction * self.workload.mean_length
        holds_a_step = self.workload.computed_a_step(self.learning.spec) <= _GPU_BUDGETS[-1]
        most = max(4 * shared, _GPU_BUDGETS[-1] if holds_a_step else _CPU_BUDGET)
        return tuple(budget for budget in (16384, *_GPU_BUDGETS, _CPU_BUDGET) if budget <= most)

    def _choose(self, frugality: int, budget: int) -> tuple[Choices, Box, list[str]]:
        choices = self.learning.copy()
        choices.choose("micro_batch_tokens", budget, "Changes speed and memory only, never the result.")
        choose_placement(choices, self.box, self.strategy)
        used = self.box.using(choices.spec.devices)
        return choices, used, choose_numerics(choices, used, self.model, self.workload, frugality)

    def _recomputing(self, choices: Choices, layers: int) -> Choices:
        choices = choices.copy()
        if not self.model.can_checkpoint:
            choices.choose("activation_checkpointing", False, "This architecture does not support it.")
            return choices
        reason = "Recomputing this many layers saves the memory needed." if layers else "It fits without."
        choices.choose("activation_checkpointing", layers if 0 < layers < self.model.layers else bool(layers), reason)
        return choices

    def _fewest_recomputed(self, frugality: int, budget: int) -> tuple[float, int] | None:
        """The seconds of a step, and the number of layers."""
        choices, used, _ = self._choose(frugality, budget)
        room = used.capacity_bytes(choices.spec.devices) * USABLE_SHARE

        def fits(layers: int) -> bool:
            spec = self._recomputing(choices, layers).spec
            return estimate_memory(spec, self.model, self.workload, used.kind).total <= room

        if fits(0):
            layers = 0
        elif fits(self.model.layers):
            layers = bisect.bisect_left(range(self.model.layers), True, key=fits)
        else:
            return None
        return timing.step_seconds(self._recomputing(choices, layers).spec, self.model, self.workload, used), layers

    def _option(self, frugality: int, budget: int, layers: int) -> Option:
        choices, used, warnings = self._choose(frugality, budget)
        choices = self._recomputing(choices, layers)
        host = estimate_host(choices.spec, self.model, used)
        if host.checkpoints + host.result > disk_room(host, used):
            choices.choose("keep_checkpoints", 1, "The disk has no room for two.")
            host = estimate_host(choices.spec, self.model, used)
        spec, seconds = choices.spec, timing.run_seconds(choices.spec, self.model, self.workload, used)
        return Option(
            spec=spec,
            choices=choices.reasons,
            memory=estimate_memory(spec, self.model, self.workload, used.kind),
            capacity_bytes=used.capacity_bytes(spec.devices),
            host=host,
            seconds=seconds,
            frugality=frugality,
            warnings=warnings + cautions(spec, used, self.model, self.workload, host, seconds),
            refusal=obstacle(spec, self.box, self.model, host),
        )

"""An option is one method, strategy and device count, at its best settings for a machine."""

import bisect
import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal, NamedTuple

from finetune_engine.contract.errors import InputError, RamError
from finetune_engine.contract.reports import ModelFacts
from finetune_engine.contract.spec import METHOD_NAMES, STRATEGY_NAMES, Spec
from finetune_engine.hardware import Capabilities, Machine
from finetune_engine.plan.estimates import timing
from finetune_engine.plan.estimates.activations import with_actual_forward
from finetune_engine.plan.estimates.memory import MemoryEstimate, estimate_memory
from finetune_engine.plan.estimates.startup import ReplayWriting, Startup, estimate_replay, estimate_startup
from finetune_engine.plan.estimates.storage import (
    HostNeeds,
    background_copy_room,
    disk_room,
    estimate_host,
    exports_that_fit,
)
from finetune_engine.plan.estimates.timing import KernelEstimate, TimeModel, expects_kernels
from finetune_engine.plan.hyperparameters import SpecBuilder
from finetune_engine.plan.search.checks import setup_error, setup_warnings
from finetune_engine.plan.search.settings import (
    MemoryOptions,
    OptimizerPrecision,
    Parallelism,
    can_stream,
    choose_forward,
    choose_numerics,
    choose_parallelism,
    choose_time_budget,
    further_memory_options,
)
from finetune_engine.plan.workload import Workload
from finetune_engine.util.units import MIB, format_bytes

Goal = Literal["best quality", "fastest", "least memory"]

USABLE_SHARE = 0.92
"""A plan may use this share of the free memory. The rest is headroom for the estimate's own error."""
_GPU_BUDGETS = (8192, 4096, 2048, 1024, 512)
_PIPELINE_BUDGETS = (4096, 2048, 1024, 512, 256, 128)
"""A pipeline needs several micro-batches a step, or its stages only take turns."""
_CPU_BUDGET = 2048
"""A CPU's products reach their full speed at this many tokens. With 400 a step takes a quarter longer."""
_WORTHWHILE_SPEED_UP = 1.03
_NOTICEABLE_SHARE = 0.1
_NOTICEABLE_SECONDS = 60


@dataclass(frozen=True)
class Option:
    """A complete spec, with its estimates and all that the plan says about it."""

    spec: Spec
    choices: dict[str, str]
    """Each spec key that the planner chose maps to the reason for its value."""
    memory: MemoryEstimate
    capacity_bytes: int
    host: HostNeeds
    exports_fit: dict[str, bool]
    seconds: float
    """The run takes this long from its launch, whatever the time budget. Without data, a typical dataset is assumed."""
    startup: Startup
    replay: ReplayWriting
    step_time: timing.StepTime
    with_kernels: KernelEstimate | None
    """This is only shown. Every other figure is for a run without fused kernels, and the plan is chosen by those."""
    optimizer_precision: OptimizerPrecision
    warnings: list[str]
    error: InputError | None
    """This error rules the option out, however much GPU memory there is."""
    verdict: str = ""
    """This sentence says why the option is recommended, or why it is not."""
    goals: tuple[Goal, ...] = ()

    @property
    def fits(self) -> bool:
        return self.error is None and self.memory.total <= self.capacity_bytes * USABLE_SHARE

    @property
    def name(self) -> str:
        spec = self.spec
        if spec.chooses_method:
            return "Search"
        return METHOD_NAMES[spec.method] + ("" if spec.strategy == "single" else f" + {STRATEGY_NAMES[spec.strategy]}")

    @property
    def streams_unasked(self) -> bool:
        """Whether it fits only by streaming, which the planner chooses when nothing else fits."""
        return bool(self.spec.stream_layers) and "stream_layers" not in self.spec.set_by_user

    @property
    def generates_slowly(self) -> bool:
        """Whether a good part of the run goes into gathering the weights for each token of the general examples."""
        return self.replay.gather_seconds > max(_NOTICEABLE_SECONDS, _NOTICEABLE_SHARE * self.seconds)

    @property
    def time_range(self) -> tuple[float, float]:
        low, high = timing.likely_range(self.seconds)
        budget = 60 * (self.spec.time_budget_minutes or math.inf)
        return min(low, budget), min(high, budget)

    @property
    def why_it_does_not_fit(self) -> str:
        """Return the sentence that says why the option does not fit."""
        needed, usable = self.memory.total, self.capacity_bytes * USABLE_SHARE
        if self.error and (needed <= usable or not isinstance(self.error, RamError)):
            return self.error.cause
        each = " a device" if self.spec.world_size > 1 else ""
        if needed > self.capacity_bytes:
            return f"Needs {format_bytes(needed)}{each}, has {format_bytes(self.capacity_bytes)}."
        return (
            f"Needs {format_bytes(needed)}{each}, {format_bytes(max(needed - usable, MIB))} more than the "
            f"{USABLE_SHARE:.0%} of {format_bytes(self.capacity_bytes)} that a plan may use."
        )

    def as_json(self, has_data: bool) -> dict[str, object]:
        settings = self.spec.by_key()
        device_reasons = [self.choices[key] for key in ("strategy", "devices") if self.fits and key in self.choices]
        with_kernels = self.with_kernels and {
            "peak_bytes": self.with_kernels.peak_bytes,
            "seconds": timing.likely_range(self.with_kernels.seconds) if has_data else None,
        }
        return {key: settings[key] for key in ("method", "strategy", "devices", "precision", "optimizer")} | {
            "fits": self.fits,
            "peak_bytes": self.memory.total,
            "capacity_bytes": self.capacity_bytes,
            "reasons": [self.verdict, *device_reasons, *self.warnings],
            "goals": self.goals,
            "seconds": self.time_range if has_data else None,
            "startup_seconds": {name: phase.seconds for name, phase in self.startup._asdict().items()},
            "with_kernels": with_kernels,
            "memory": self.memory._asdict(),
            "host": self.host._asdict(),
            "exports_fit": self.exports_fit,
            "settings": settings,
            "choices": self.choices,
        }


class _Candidate(NamedTuple):
    """A micro-batch budget in tokens, with the savings that make it fit."""

    budget: int
    savings: MemoryOptions
    step_seconds: float


@dataclass(frozen=True)
class Search:
    """A search over the settings that change only time and memory. `learning` has all the others filled in."""

    learning: SpecBuilder
    parallelism: Parallelism
    machine: Machine
    model: ModelFacts
    workload: Workload

    def best(self) -> Option:
        """Return the fastest of the most exact settings that fit or, if none do, the smallest."""
        is_full = self.learning.spec.method == "full"
        for optimizer_precision in list(OptimizerPrecision) if is_full else [OptimizerPrecision.EXACT]:
            fastest = self._fastest(optimizer_precision)
            if fastest and (option := self._option(optimizer_precision, fastest.budget, fastest.savings)).fits:
                return option
        # Offloading needs RAM, so the fastest candidate may be ruled out where a slower one is not.
        candidates = self._with_further_memory_options(optimizer_precision)
        options = (self._option(optimizer_precision, one.budget, one.savings) for one in candidates)
        return next((option for option in options if option.fits), None) or self.smallest()

    def smallest(self) -> Option:
        """Return the settings that need the least memory. They offload, tile and stream only if nothing else fits."""
        budget = self._budgets()[-1]

        def smallest_of(*savings: MemoryOptions) -> Option:
            tried = (self._option(OptimizerPrecision.BF16_MOMENTS, budget, one, saves_memory=True) for one in savings)
            return min(tried, key=lambda option: option.memory.total)

        plain = smallest_of(MemoryOptions(self.model.layers), MemoryOptions())
        return plain if plain.memory.total <= self._room_bytes else smallest_of(self._most_savings)

    @cached_property
    def _most_savings(self) -> MemoryOptions:
        spec = self._parallel_choices.spec
        *_, most = further_memory_options(spec, self.model, self._device)
        return most._replace(streamed_layers=self.model.layers * can_stream(spec, self.model, self._device))

    def _with_further_memory_options(self, optimizer_precision: OptimizerPrecision) -> list[_Candidate]:
        """Return the candidates that fit by offloading, tiling or streaming, the fastest first and the streaming last.

        Streaming favours large micro-batches, since each one brings every streamed layer to the device twice.
        """
        candidates: list[_Candidate] = []
        for budget in reversed(self._budgets()):
            choices, _ = self._choose(optimizer_precision, budget)
            if not self._fits(choices, self._most_savings):
                break
            for savings in further_memory_options(choices.spec, self.model, self._device):
                variants = [savings._replace(streamed_layers=n) for n in range(self._most_savings.streamed_layers + 1)]
                candidates += filter(None, [self._first_that_fits(choices, budget, variants)])
            if self._takes_one_micro_batch(budget):
                break
        near_fastest = _WORTHWHILE_SPEED_UP * min((one.step_seconds for one in candidates), default=0)

        def cost(candidate: _Candidate) -> tuple[bool, float, int]:
            streamed = candidate.savings.streamed_layers
            return streamed > 0, max(candidate.step_seconds, near_fastest), streamed

        return sorted(candidates, key=cost)

    def _fastest(self, optimizer_precision: OptimizerPrecision) -> _Candidate | None:
        """Return the fastest micro-batch budget that fits at this optimizer precision, if any does."""
        best: _Candidate | None = None
        rising_checkpointing = [MemoryOptions(layers) for layers in range(self.model.layers + 1)]
        for budget in reversed(self._budgets()):
            choices, _ = self._choose(optimizer_precision, budget)
            candidate = self._first_that_fits(choices, budget, rising_checkpointing)
            if candidate is None:
                break  # A larger budget needs more memory still.
            is_free_on_cpu = not (self.machine.gpus or self._is_pipeline or candidate.savings.checkpointed_layers)
            if best is None or is_free_on_cpu or candidate.step_seconds * _WORTHWHILE_SPEED_UP < best.step_seconds:
                best = candidate
            if self.machine.gpus and self._takes_one_micro_batch(budget):
                break  # A larger budget cannot be faster.
        return best

    def _budgets(self) -> tuple[int, ...]:
        """Return the values of `micro_batch_tokens` that are worth trying, the largest first."""
        if "micro_batch_tokens" in self.learning.spec.set_by_user:
            return (self.learning.spec.micro_batch_tokens,)
        if self._is_pipeline:
            return _PIPELINE_BUDGETS
        if self.machine.gpus:
            return _GPU_BUDGETS
        # More tokens are only worth it to hold several examples beside a long shared prefix.
        spec = with_actual_forward(self.learning.spec, self.model, self._device)
        shared = self.workload.shared_fraction * self.workload.mean_length if spec.forward == "packed" else 0
        return tuple(budget for budget in (16384, *_GPU_BUDGETS) if budget <= max(4 * shared, _CPU_BUDGET))

    @cached_property
    def _parallel_choices(self) -> SpecBuilder:
        choices = self.learning.copy()
        choose_parallelism(choices, self.machine, self.parallelism)
        if self._is_pipeline:
            cost = round(timing.head_cost_in_layers(choices.spec, self.model, self.workload), 1)
            choices.choose("pipeline_head_cost", cost, "From the vocabulary's size and the share of trained tokens.")
        return choices

    @property
    def _is_pipeline(self) -> bool:
        return self.parallelism.strategy == "pipeline"

    @cached_property
    def _used_machine(self) -> Machine:
        return self.machine.using(self.parallelism.devices)

    @cached_property
    def _device(self) -> Capabilities:
        return self._used_machine.capabilities

    @cached_property
    def _capacity_bytes(self) -> int:
        return self._used_machine.capacity_bytes(self.parallelism.devices)

    @property
    def _room_bytes(self) -> float:
        return self._capacity_bytes * USABLE_SHARE

    def _estimate_memory(self, spec: Spec) -> MemoryEstimate:
        return estimate_memory(spec, self.model, self.workload, self._device, self.machine.torch_version)

    def _estimate_with_kernels(self, spec: Spec, host: HostNeeds, other_seconds: float) -> KernelEstimate | None:
        used = self._used_machine
        if not expects_kernels(spec, self.model, used):
            return None
        memory = estimate_memory(spec, self.model, self.workload, self._device, used.torch_version, with_kernels=True)
        step_time = TimeModel(spec, self.model, self.workload, used).step(with_kernels=True)
        return KernelEstimate(memory.total, other_seconds + self._run_seconds(spec, step_time, host, memory))

    def _run_seconds(self, spec: Spec, step_time: timing.StepTime, host: HostNeeds, memory: MemoryEstimate) -> float:
        copy_room = background_copy_room(spec, self.model, self._used_machine, memory.total)
        return timing.run_seconds(spec, self.workload.steps(spec), step_time, host, copy_room)

    def _takes_one_micro_batch(self, budget: int) -> bool:
        spec = self._parallel_choices.spec.model_copy(update={"micro_batch_tokens": budget})
        return self.workload.micro_batches(with_actual_forward(spec, self.model, self._device)) == 1

    def _choose(self, optimizer_precision: OptimizerPrecision, budget: int) -> tuple[SpecBuilder, list[str]]:
        """Return the settings apart from activation checkpointing, and the warnings that they earn."""
        choices = self._parallel_choices.copy()
        choices.choose("micro_batch_tokens", budget, "Changes speed and memory only, never the result.")
        if choices.spec.replay and self._device.needs_fixed_shapes:
            choices.choose("replay", 0.0, "This device's fixed shapes do not hold replayed examples.")
        if choices.spec.prompt_loss_weight and self._device.needs_fixed_shapes:
            choices.choose("prompt_loss_weight", 0.0, "This device's fixed shapes do not hold weights for tokens.")
        warnings = choose_forward(choices, self.model, self.machine)
        warnings += choose_numerics(choices, self._used_machine, self.model, self.workload, optimizer_precision)
        return choices, warnings

    def _with_fsdp_reduction(self, choices: SpecBuilder, saves_memory: bool = False) -> SpecBuilder:
        """Have FSDP reduce once a step, if the memory that the other settings leave holds the unsharded gradients."""
        if choices.spec.strategy != "fsdp":
            return choices
        choices = choices.copy()
        actual = with_actual_forward(choices.spec, self.model, self._device)
        holding = actual.model_copy(update={"fsdp_reduce_once": True})
        if self.workload.micro_batches(holding) == 1:
            choices.choose("fsdp_reduce_once", False, "A typical step has only one micro-batch.")
        elif not holding.holds_unsharded_gradients:
            choices.choose("fsdp_reduce_once", False, "Unsharded gradients would be accumulated in bf16.")
        elif saves_memory or self._estimate_memory(holding).total > self._room_bytes:
            choices.choose("fsdp_reduce_once", False, "Sharded gradients need less memory.")
        else:
            choices.choose("fsdp_reduce_once", True, "The unsharded gradients fit, which saves communication.")
        return choices

    def _first_that_fits(
        self, choices: SpecBuilder, budget: int, rising_savings: list[MemoryOptions]
    ) -> _Candidate | None:
        fits = partial(self._fits, choices)
        if fits(rising_savings[0]):
            savings = rising_savings[0]
        elif fits(rising_savings[-1]):
            savings = rising_savings[bisect.bisect_left(rising_savings, True, key=fits)]
        else:
            return None
        spec = self._with_fsdp_reduction(savings.applied_to(choices, self.model)).spec
        return _Candidate(budget, savings, TimeModel(spec, self.model, self.workload, self._used_machine).step().total)

    def _fits(self, choices: SpecBuilder, savings: MemoryOptions) -> bool:
        return self._estimate_memory(savings.applied_to(choices, self.model).spec).total <= self._room_bytes

    def _option(
        self, optimizer_precision: OptimizerPrecision, budget: int, savings: MemoryOptions, saves_memory: bool = False
    ) -> Option:
        choices, warnings = self._choose(optimizer_precision, budget)
        used = self._used_machine
        choices = self._with_fsdp_reduction(savings.applied_to(choices, self.model), saves_memory)
        host = estimate_host(choices.spec, self.model, self.workload, used)
        if host.checkpoints + host.result > disk_room(host, used):
            choices.choose("keep_checkpoints", 1, "The disk has no room for two.")
            host = estimate_host(choices.spec, self.model, self.workload, used)
        step_time = TimeModel(choices.spec, self.model, self.workload, used).step()
        memory = self._estimate_memory(choices.spec)
        steps_seconds = self._run_seconds(choices.spec, step_time, host, memory)

        def other_work() -> tuple[Startup, ReplayWriting, float]:
            times = TimeModel(choices.spec, self.model, self.workload, used)
            replay = estimate_replay(times)
            startup = estimate_startup(times, step_time, host, replay.ahead)
            return startup, replay, startup.seconds + replay.later_seconds

        startup, replay, other_seconds = other_work()
        if not self.workload.is_assumed and choose_time_budget(choices, used, steps_seconds + other_seconds):
            startup, replay, other_seconds = other_work()  # A budget changes what comes before the first step.
        seconds = steps_seconds + other_seconds
        spec = choices.spec
        actual_spec = with_actual_forward(spec, self.model, self._device)
        return Option(
            spec=spec,
            choices=choices.reasons,
            memory=memory,
            capacity_bytes=self._capacity_bytes,
            host=host,
            exports_fit=exports_that_fit(host, used),
            seconds=seconds,
            startup=startup,
            replay=replay,
            step_time=step_time,
            with_kernels=self._estimate_with_kernels(spec, host, other_seconds),
            optimizer_precision=optimizer_precision,
            warnings=warnings + setup_warnings(actual_spec, used, self.model, self.workload, host, seconds),
            error=setup_error(spec, self.machine, self.model, host),
        )

"""The start-up race, in which a kernel earns its place: it must give the reference's results, and save time.

The probe has chosen a sound mode without kernels. Each group of kernels then challenges the best mode so far. A kernel
that is wrong, raises or is slower costs a notice, and never the run.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from time import perf_counter

from finetune_engine.contract.example import Example
from finetune_engine.contract.sizes import MAX_RACE_ROUNDS, MIN_RACE_ROUNDS, RACE_SECONDS, WORTHWHILE_BUILD_SHARE
from finetune_engine.hardware.device import release_cached_memory, synchronize
from finetune_engine.model.base import REFERENCE_MODE, ForwardMode
from finetune_engine.model.ops.compiled_layers import CompiledLayers
from finetune_engine.model.ops.cross_entropy import FusedCrossEntropy
from finetune_engine.model.ops.delta_rule import FLA_DELTA_RULE
from finetune_engine.model.ops.frozen_experts import GroupedProducts
from finetune_engine.model.ops.gated_activation import FusedGatedActivation
from finetune_engine.model.ops.kernel import Kernel
from finetune_engine.model.ops.rms_norm import FusedRmsNorm
from finetune_engine.model.ops.rotary import FusedRotary
from finetune_engine.model.ops.varlen_attention import EFFICIENT_ATTENTION, FLASH_ATTENTION
from finetune_engine.model.tuning.gradients import PassResult
from finetune_engine.model.tuning.probe import Probe, nonzero_adapter

_SECONDS_TO_TIME_A_CLOSE_RACE = 20.0
_CLEAR_MARGIN = 1.03
FUSED_CROSS_ENTROPY = FusedCrossEntropy()
LIGER_KERNELS: tuple[Kernel, ...] = (FusedRmsNorm(), FusedRotary(), FusedGatedActivation())
COMPILED_LAYERS = CompiledLayers(replaces=LIGER_KERNELS)

KERNEL_GROUPS: list[tuple[Kernel, ...]] = [
    (EFFICIENT_ATTENTION, FLASH_ATTENTION),
    (FLA_DELTA_RULE,),
    (*LIGER_KERNELS, FUSED_CROSS_ENTROPY),
    (GroupedProducts(),),
    (COMPILED_LAYERS,),
]
"""Each group is timed as a whole against the best mode so far. Its members are checked for correctness one by one."""


@dataclass
class Race:
    """Adds kernels to a model's forward mode. Every rank must call the same methods, and all reach the same result."""

    probe: Probe
    examples: Sequence[Example]
    """One micro-batch of the run's own examples. It is timed, and it is long enough to cross a kernel's tiles."""
    speedups: dict[str, float] = field(default_factory=dict)
    """The results of earlier trials on this device and model, which are not timed again. New ones are added."""
    close_trials: set[str] = field(default_factory=set)
    """The trials whose result noise could have decided. Another run should time them again."""
    notices: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._base_mode = self.probe.model.mode

    def run(self, run_seconds: float) -> None:
        """Leave the model with the kernels that are sound and faster, for a run that is planned to take so long."""
        mode = self._base_mode
        for group in KERNEL_GROUPS:
            affordable = [kernel for kernel in group if kernel.set_up_seconds <= WORTHWHILE_BUILD_SHARE * run_seconds]
            mode = self._challenge(mode, self._applicable(affordable))
        self.probe.model.set_forward_mode(mode)

    def confirm(self, kernels: Sequence[Kernel]) -> None:
        """Leave the model with those of an earlier race's winners that are still sound. Nothing is timed."""
        mode = self._base_mode
        self.probe.model.set_forward_mode(mode.with_kernels(self._sound(mode, self._applicable(kernels))))

    def _applicable(self, kernels: Sequence[Kernel]) -> list[Kernel]:
        model = self.probe.model
        return [
            kernel
            for kernel in kernels
            if (self._base_mode.path == "packed" or not kernel.needs_packed_rows)
            and all(model.of_each_stage(kernel.applies_to(model.model, model.device, model.compute_dtype)))
            and self.probe.guard.allows(kernel.name)
        ]

    def _challenge(self, best: ForwardMode, kernels: list[Kernel]) -> ForwardMode:
        """Return `best` with the sound ones among these kernels if that is faster, and otherwise as it is."""
        is_known_to_lose = self.speedups.get(_trial_name(best, kernels), math.inf) <= 1
        if not is_known_to_lose:
            kernels = self._sound(best, kernels)
        if not kernels:
            return best
        trial = _trial_name(best, kernels)
        reason = None if trial in self.speedups else self._time(best, kernels)
        if reason is None and self.speedups[trial] > 1:
            return best.with_kernels(kernels)
        reason = reason or f"a pass takes {1 / self.speedups[trial]:.2f} times as long"
        self.notices.append(f"The run goes without {_names(kernels)}, since with that {reason}.")
        return best

    def _sound(self, mode: ForwardMode, kernels: list[Kernel]) -> list[Kernel]:
        """Return the kernels that keep the reference's results when they are added to a mode."""
        if len(kernels) > 1 and not self.probe.guard.tries_one_by_one and self._failure(mode, kernels) is None:
            return kernels
        sound: list[Kernel] = []
        rejected: dict[str, list[Kernel]] = {}  # One reason, such as a missing compiler, may stop several kernels.
        for kernel in kernels:
            reason = self._failure(mode.with_kernels(sound), [kernel])
            if reason is None:
                sound.append(kernel)
            else:
                rejected.setdefault(reason, []).append(kernel)
        self.notices += [
            f"The run goes without {_names(lost)}, since with that {why}." for why, lost in rejected.items()
        ]
        return sound

    def _failure(self, mode: ForwardMode, kernels: list[Kernel]) -> str | None:
        """Return why kernels are unsound in a mode, on the run's own examples or on the probe's awkward ones."""
        probe = self.probe

        def failure(examples: Sequence[Example], expected: PassResult) -> str | None:
            check = partial(probe.check_pass, mode.with_kernels(kernels), examples, expected)
            return probe.failure_on_any_rank(check, [kernel.name for kernel in kernels], tolerates_out_of_memory=True)

        # The ranks agree after each pass, since under FSDP a fault may show in only one rank's shard of the gradients.
        with nonzero_adapter(probe.model):
            if isinstance(own := self._expected_of_own_examples, str):
                return own
            # The run's own examples go first, because a compiler tunes for the first sizes that it sees.
            return failure(self.examples, own) or failure(probe.examples, self._expected_of_probe_examples)

    @cached_property
    def _expected_of_probe_examples(self) -> PassResult:
        return self.probe.measure_pass(REFERENCE_MODE, self.probe.examples)

    @cached_property
    def _expected_of_own_examples(self) -> PassResult | str:
        """The probed mode's result, whose memory the plan allows for, or else why there is none.

        If the plan was too hopeful, the examples are halved here, as the run's micro-batches will be.
        """
        results: list[PassResult] = []

        def measure() -> None:
            results.append(self.probe.measure_pass(self._base_mode, self.examples))

        while reason := self.probe.failure_on_any_rank(measure, [], tolerates_out_of_memory=True):
            if (fewer := _halved(self.examples)) is None:
                return f"the results cannot be checked, because even without it {reason}"
            self.examples = fewer
            release_cached_memory()
        return results[-1]

    def _time(self, best: ForwardMode, kernels: list[Kernel]) -> str | None:
        """Record the kernels' speed-up, or return why they failed. Both modes have run before.

        The modes run in turns, so that a drifting clock rate favours neither. Noise only ever adds time, so each mode's
        fastest pass counts. A cost that both share, such as FSDP's gathers, then does not change the winner.
        """
        times: tuple[list[float], list[float]] = ([], [])
        before, after = times
        is_clear = False
        while len(before) < MIN_RACE_ROUNDS or (
            len(before) < MAX_RACE_ROUNDS
            and sum(before + after) < (RACE_SECONDS if is_clear else _SECONDS_TO_TIME_A_CLOSE_RACE)
        ):
            own: list[float] = []
            take_round = partial(self._time_passes, [best, best.with_kernels(kernels)], own)
            names = [kernel.name for kernel in kernels]
            if reason := self.probe.failure_on_any_rank(take_round, names, tolerates_out_of_memory=True):
                return reason
            for seconds, by_rank in zip(times, zip(*self.probe.all_gather(own), strict=True), strict=True):
                seconds.append(max(by_rank))
            is_clear = min(before) > _CLEAR_MARGIN * max(after) or min(after) > _CLEAR_MARGIN * max(before)
        trial = _trial_name(best, kernels)
        self.speedups[trial] = min(before) / min(after)
        if not is_clear:
            self.close_trials.add(trial)
        return None

    def _time_passes(self, modes: list[ForwardMode], seconds: list[float]) -> None:
        """Add the time of a forward and a backward pass in each mode to `seconds`."""
        model = self.probe.model
        for mode in modes:
            model.set_forward_mode(mode)
            synchronize(model.device)
            began = perf_counter()
            self.probe.forward_and_backward(self.examples)
            synchronize(model.device)
            seconds.append(perf_counter() - began)
            model.zero_grad()


def _halved(examples: Sequence[Example]) -> Sequence[Example] | None:
    """Return half of the examples, or the second half of a single one, whose trained tokens are at its end."""
    if len(examples) > 1:
        return examples[: len(examples) // 2]
    (example,) = examples
    return [example.select(slice(len(example) // 2, None))] if len(example) >= 4 else None


def _trial_name(best: ForwardMode, kernels: Sequence[Kernel]) -> str:
    return f"{_names(kernels)} against {_names(best.kernels) or 'no kernels'}"


def _names(kernels: Sequence[Kernel]) -> str:
    return ", ".join(kernel.name for kernel in kernels)


def all_kernels() -> list[Kernel]:
    return [kernel for group in KERNEL_GROUPS for kernel in group]

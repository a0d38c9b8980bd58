"""One method at its best settings for a box."""

import bisect
import copy
import itertools
from dataclasses import dataclass
from functools import partial
from typing import Any

from finetune_engine.errors import InputError
from finetune_engine.hardware import GAUDI_UNTESTED, Box
from finetune_engine.plan.learning import Choices, choose_learning
from finetune_engine.plan.memory import MemoryEstimate, estimate_memory, offloaded_bytes
from finetune_engine.plan.numerics import choose_numerics
from finetune_engine.plan.placement import candidate_strategies, choose_placement, refusal
from finetune_engine.reports import DataReport, ModelFacts
from finetune_engine.spec import Spec, Strategy
from finetune_engine.units import format_bytes

_USABLE_SHARE = 0.9
"""The rest is headroom for fragmentation and for the estimate's own error."""
_GPU_BUDGETS = (8192, 4096, 2048, 1024, 512)


@dataclass(frozen=True)
class Option:
    spec: Spec
    choices: dict[str, str]
    """The reason for each key that the planner chose."""
    memory: MemoryEstimate
    capacity_bytes: int
    warnings: list[str]
    refusal: InputError | None
    verdict: str = ""

    @property
    def fits(self) -> bool:
        return self.refusal is None and self.memory.total <= self.capacity_bytes * _USABLE_SHARE

    @property
    def shortfall(self) -> str:
        if self.refusal:
            return self.refusal.cause
        each, usable = " a device" * (self.spec.world_size > 1), format_bytes(self.capacity_bytes * _USABLE_SHARE)
        return f"Needs {format_bytes(self.memory.total)}{each}, and {usable} can be used."

    def as_json(self) -> dict[str, Any]:
        settings = self.spec.by_key()
        spread = [self.choices["strategy"]] if self.fits and "strategy" in self.choices else []
        return {key: settings[key] for key in ("method", "strategy", "devices", "precision", "optimizer")} | {
            "fits": self.fits,
            "peak_bytes": self.memory.total,
            "capacity_bytes": self.capacity_bytes,
            "reasons": [self.verdict, *spread, *self.warnings],
            "memory": self.memory.model_dump(),
            "settings": settings,
            "choices": self.choices,
        }


def best_option(request: Spec, box: Box, model: ModelFacts, data: DataReport | None) -> Option:
    """The most exact settings that fit, and of those the fastest; or, where none do, the smallest."""
    learning, tried = Choices(request), []
    choose_learning(learning, model, data)

    def attempt(strategy: Strategy, frugality: int, budget: int, layers: int) -> Option:
        choices = copy.deepcopy(learning)
        choices.choose("micro_batch_tokens", budget, "Changes speed and memory only, never the result.")
        reason = "Recomputing this many layers is what makes it fit." if layers else "It fits without."
        choices.choose("activation_checkpointing", layers if 0 < layers < model.layers else bool(layers), reason)
        tried.append(_complete(choices, strategy, frugality, box, model, data))
        return tried[-1]

    budgets = _GPU_BUDGETS if box.gpus else _cpu_budgets(data)
    for frugality, strategy in itertools.product((0, 1, 2), candidate_strategies(request, box)):
        at = partial(attempt, strategy, frugality)
        for budget in budgets:
            if (option := at(budget, 0)).fits:
                return option
        fewest = bisect.bisect_left(range(model.layers + 1), True, key=lambda layers: at(budgets[-1], layers).fits)
        if fewest <= model.layers:  # A larger budget may then come free, where the longest example exceeds it anyway.
            return next(option for budget in budgets if (option := at(budget, fewest)).fits)
    return min(reversed(tried), key=lambda option: (option.refusal is not None, option.memory.total))


def _cpu_budgets(data: DataReport | None) -> tuple[int, ...]:
    """A CPU is busy with few tokens. More are only worth it to get several examples beside a long shared opening."""
    shared = data.shared_fraction * data.tokens / data.example_count if data else 0
    return tuple(budget for budget in (16384, *_GPU_BUDGETS) if budget <= max(512, 4 * shared))


def _complete(
    choices: Choices, strategy: Strategy, frugality: int, box: Box, model: ModelFacts, data: DataReport | None
) -> Option:
    choose_placement(choices, box, strategy)
    warnings = choose_numerics(choices, box.using(choices.spec.devices), model, data, frugality)
    spec = choices.spec
    if box.kind == "hpu":
        warnings.append(GAUDI_UNTESTED)
    if spec.lora.dropout and spec.method != "full" and spec.forward == "packed" and data and data.shared_fraction:
        warnings.append("An opening that examples share is computed once, and so has one dropout mask for them all.")
    if spec.batch_size < spec.world_size and data:
        warnings.append(f"A step's {spec.batch_size} examples leave some of the {spec.world_size} devices idle.")
    if spec.method != "qlora" and any(key.startswith("quant.") for key in spec.set_by_user):
        warnings.append("The quant keys have no effect, since only method=qlora quantises the model.")
    longest = data.longest if data else spec.max_length
    assert longest is not None
    memory, refused = estimate_memory(spec, model, longest, box.kind), refusal(spec, box)
    if spec.method == "qlora" and not any(group.can_be_quantised for group in model.linears):
        cause = f"bitsandbytes can quantise none of {model.architecture}'s layers."
        refused = InputError("No QLoRA for this model", cause, "Use --set method=lora.")
    if (in_ram := offloaded_bytes(spec, model) * spec.devices) > box.host.ram_free_bytes * _USABLE_SHARE:
        cause = f"Offloading needs {format_bytes(in_ram)} of RAM, and {format_bytes(box.host.ram_free_bytes)} is free."
        refused = refused or InputError("Too little RAM", cause, "Use --set cpu_offload=false, or an adapter.")
    return Option(spec, choices.reasons, memory, box.capacity_bytes(spec.devices), warnings, refused)

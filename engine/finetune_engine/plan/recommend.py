"""Each method at its best settings for this box, and the one to choose."""

from dataclasses import dataclass, replace
from typing import Any, get_args

from finetune_engine.errors import InputError
from finetune_engine.hardware import Box
from finetune_engine.plan.learning import training_examples
from finetune_engine.plan.memory import adapted_linears
from finetune_engine.plan.options import Option, best_option
from finetune_engine.reports import DataReport, ModelFacts
from finetune_engine.spec import METHOD_NAMES, Method, Spec
from finetune_engine.units import format_parameters

_FULL_NEEDS_EXAMPLES = 2000


@dataclass(frozen=True)
class Plan:
    model: ModelFacts
    data: DataReport | None
    options: list[Option]
    recommended: Option | None

    def steps(self, option: Option) -> int | None:
        return option.spec.total_steps(training_examples(option.spec, self.data)) if self.data else None

    def require_recommended(self) -> Option:
        if self.recommended is None:
            raise self.misfit()
        return self.recommended

    def misfit(self) -> InputError:
        fitting = [option for option in self.options if option.fits]
        return InputError(
            "This run does not fit the box",
            " ".join(f"{METHOD_NAMES[o.spec.method]}: {o.shortfall}" for o in self.options if not o.fits),
            f"Use --set method={fitting[0].spec.method}."
            if fitting
            else "Choose a smaller model, or lower max_length.",
        )

    def as_json(self) -> dict[str, Any]:
        return {
            "model": self.model.model_dump(exclude={"linears"}),
            "recommended": self.recommended.as_json() if self.recommended else None,
            "alternatives": [option.as_json() for option in self.options if option is not self.recommended],
            "warnings": self.data.notices() if self.data else [],
        }


def make_plan(request: Spec, box: Box, model: ModelFacts, data: DataReport | None) -> Plan:
    _check(request, model)
    pinned = request.replace({"model": model.name, "revision": model.revision})
    options = {method: best_option(pinned.replace({"method": method}), box, model, data) for method in get_args(Method)}
    order, reason = _preference(request, box, model, data)
    if (refused := options[order[0]].refusal) and all(options[method].refusal for method in order):
        raise refused
    chosen = next((method for method in order if options[method].fits), None)
    judged = {}
    for method, option in options.items():
        verdict = _TRADE_OFFS[method] if option.fits else option.shortfall
        if method == chosen:
            verdict = reason if method == order[0] else f"{METHOD_NAMES[order[0]]} does not fit. {verdict}"
        judged[method] = replace(option, verdict=verdict, choices=option.choices | {"method": verdict})
    return Plan(model, data, list(judged.values()), judged[chosen] if chosen else None)


_TRADE_OFFS: dict[Method, str] = {
    "full": "Trains every weight: learns the most from large data, and forgets the most.",
    "lora": "Trains a small adapter on the frozen model: fast, and hard to overdo.",
    "qlora": "LoRA on a quantised model: the least memory, but slower and a little less exact.",
}


def _preference(request: Spec, box: Box, model: ModelFacts, data: DataReport | None) -> tuple[list[Method], str]:
    """The methods from best to worst, with the reason for the first."""
    adapters: list[Method] = ["lora", "qlora"]
    if "method" in request.set_by_user:
        return [request.method], f"You chose it. {_TRADE_OFFS[request.method]}"
    if any(key.startswith("quant.") for key in request.set_by_user):
        return ["qlora"], "You set how the model is quantised."
    if any(key.startswith("lora.") for key in request.set_by_user):
        return adapters, "You set the adapter's options."
    if not box.gpus:
        return adapters, "With no GPU, an adapter trains fastest, and learns about as much as full training."
    if data and (examples := request.sampled(data.example_count)) < _FULL_NEEDS_EXAMPLES:
        size = format_parameters(model.parameters)
        return adapters, f"{examples:,} examples are too few to retrain {size} weights; an adapter forgets less."
    return ["full", *adapters], "It fits, and training every weight learns the most."


def _check(request: Spec, model: ModelFacts) -> None:
    request.check_max_length(model.context_length)
    for target in request.lora.targets:
        if not adapted_linears(model, request.lora.targets if target == "all-linear" else (target,)):
            known = ", ".join(dict.fromkeys(group.name.rpartition(".")[2] for group in model.linears))
            raise InputError(
                "Unknown LoRA target",
                f"The model has no linear layer '{target}'; it has {known}.",
                "List some of those in lora.targets, or give all-linear alone.",
            )

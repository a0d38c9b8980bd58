"""The forward path that a run really takes may be slower than the one in its spec."""

from typing import get_args

from finetune_engine.contract.reports import ModelFacts
from finetune_engine.contract.spec import ForwardPath, Spec
from finetune_engine.hardware import DeviceKind
from finetune_engine.plan.learning import Choices

_FASTEST_FIRST: tuple[ForwardPath, ...] = get_args(ForwardPath)
_REASONS: dict[ForwardPath, str] = {
    "packed": "This architecture can pack examples together without padding, which is fastest.",
    "padded": "This architecture cannot pack examples together, so they are padded.",
    "plain": "This architecture needs its own forward pass, which holds every token's logits at once.",
}
_GAUDI_REASON = "A Gaudi needs fixed shapes, so it always runs the model's own forward pass."


def choose_forward(choices: Choices, model: ModelFacts, kind: DeviceKind) -> list[str]:
    """Choose the fastest path that can run. Return a warning if the user asked for a faster one."""
    fastest = _fastest_forward(model, kind)
    reason = _GAUDI_REASON if kind == "hpu" else _REASONS[fastest]
    choices.choose("forward", fastest, reason)
    asked = choices.spec.forward
    if with_actual_forward(choices.spec, model, kind).forward == asked:
        return []
    return [f"You set forward={asked}, but memory and time are estimated for forward={fastest}. {reason}"]


def with_actual_forward(spec: Spec, model: ModelFacts, kind: DeviceKind) -> Spec:
    """Return the spec with the forward path that the engine is expected to take, for estimates to work from."""
    fastest = _fastest_forward(model, kind)
    if _FASTEST_FIRST.index(spec.forward) >= _FASTEST_FIRST.index(fastest):
        return spec
    return spec.model_copy(update={"forward": fastest})


def _fastest_forward(model: ModelFacts, kind: DeviceKind) -> ForwardPath:
    return "plain" if kind == "hpu" else model.fastest_forward

"""Finds out, with no weights, whether the chunked loss can reproduce what a model does to its logits."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from finetune_engine.model.ops.linear_cross_entropy import scale_logits

_TOKENS = 2


class _BackboneOutput(BaseModelOutput):  # type: ignore[misc]
    """Holds hidden states, and answers None for whatever else an architecture's own output class would have."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


def has_known_head(model: PreTrainedModel) -> bool:
    """Return whether the model's logits are its head's output, scaled and soft-capped just as its config says.

    The model's own `forward` runs with its backbone skipped and its head's output replaced by a wide ramp. All that
    follows the head needs no weights, so it runs on real numbers although the model is on the meta device.
    """
    head = model.get_output_embeddings()
    if head is None:
        return False
    config = model.config.get_text_config()
    ramp = torch.linspace(-200, 200, config.vocab_size)
    input_shapes = []

    def skip_backbone(*_args: object, **_kwargs: object) -> _BackboneOutput:
        return _BackboneOutput(last_hidden_state=torch.empty(1, _TOKENS, _backbone_width(model), device="meta"))

    def emit_ramp(hidden_states: torch.Tensor) -> torch.Tensor:
        input_shapes.append(hidden_states.shape[:-1])
        return ramp.expand(*hidden_states.shape[:-1], head.weight.shape[0]).clone()

    input_ids = torch.zeros(1, _TOKENS, dtype=torch.long)
    with ExitStack() as stack, torch.no_grad():
        stack.enter_context(_forward_replaced(head, emit_ramp))
        for backbone in _backbones(model, head):
            stack.enter_context(_forward_replaced(backbone, skip_backbone))
        try:
            logits = model(input_ids=input_ids, use_cache=False).logits[0, 0].float()
            is_as_expected = torch.allclose(logits, scale_logits(config, ramp), rtol=1e-2, atol=1e-2)
        except Exception:  # An unusual head may fail in any way, and the plain path is right for every head.
            return False
    return is_as_expected and input_shapes == [(1, _TOKENS)]


def _backbones(model: PreTrainedModel, head: torch.nn.Module) -> list[PreTrainedModel]:
    """Return every inner model that lacks the head. Most models call the outermost, but OPT calls the one inside it."""
    return [part for part in model.modules() if isinstance(part, PreTrainedModel) and head not in part.modules()]


def _backbone_width(model: PreTrainedModel) -> int:
    width: int = getattr(model.config.get_text_config(), "hidden_size", model.get_input_embeddings().weight.shape[1])
    return width


@contextmanager
def _forward_replaced(module: torch.nn.Module, replacement: Callable[..., object]) -> Iterator[None]:
    module.forward = replacement
    try:
        yield
    finally:
        del module.forward  # The class's own method shows through again.

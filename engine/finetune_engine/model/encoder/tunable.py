"""An encoder with a head, as the training loop fine-tunes it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from finetune_engine.contract.errors import InputError, summarise
from finetune_engine.contract.example import Example
from finetune_engine.contract.reports import IGNORE_INDEX
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware.device import before_pass, to_device
from finetune_engine.model.base import Model
from finetune_engine.model.batch import MicroBatch
from finetune_engine.model.encoder.backbone import Backbone
from finetune_engine.model.encoder.standalone import Floats, Reading, Window, model_inputs, pool
from finetune_engine.model.loading.placement import DTYPES

LogLikelihoods = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes logits [n, logits], their targets [n, columns] and the prior [logits]. Returns [n]."""

_HEAD_LEARNING_RATE = 7e-4
_USUAL_WIDTH = 768
"""The head starts from nothing, so its output is scaled until it learns at that rate, or faster if it is narrower."""


def example_of(window: Window, targets: Floats) -> Example:
    """Return a window's example, given a target for each of its positions [positions, columns].

    A batch takes each label to be predicted at the position before it, so the labels mark the positions after these.
    """
    positions, firsts = np.unique(window.positions, return_index=True)  # Two words may share a token.
    labels = np.full(len(window.ids), IGNORE_INDEX)
    labels[positions + 1] = 0
    return Example(np.array(window.ids, np.int64), labels, targets[firsts].astype(np.float64))


class Encoder(Model):
    """Its weights stay in fp32. The token embeddings are frozen, since a small dataset reaches few of them."""

    def __init__(
        self, backbone: Backbone, reading: Reading, spec: Spec, prior: tuple[Floats, float], likelihoods: LogLikelihoods
    ) -> None:
        """`prior` has the logits to start from, and the size of a typical change to one."""
        inner = backbone.model
        for frozen in filter(None, (inner.get_input_embeddings(), getattr(inner, "pooler", None))):
            frozen.requires_grad_(False)
        super().__init__(_with_adapter(inner, spec) if spec.method == "lora" else inner, DTYPES[spec.precision])
        self.backbone = backbone
        self.reading = reading
        self._likelihoods = likelihoods
        self._prior = to_device(prior[0], inner.device)
        self._gain = prior[1] * _HEAD_LEARNING_RATE / spec.learning_rate * _USUAL_WIDTH / inner.config.hidden_size
        self.head_weight = torch.nn.Parameter(self._prior.new_zeros(inner.config.hidden_size, len(self._prior)))
        self.head_bias = torch.nn.Parameter(torch.zeros_like(self._prior))

    def trainable_parameters(self) -> dict[str, torch.nn.Parameter]:
        return super().trainable_parameters() | {"head.weight": self.head_weight, "head.bias": self.head_bias}

    def head(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the head's weight [hidden, logits] and its bias [logits]."""
        return self._gain * self.head_weight, self._prior + self._gain * self.head_bias

    def forward(self, batch: MicroBatch, token_weights: torch.Tensor | None = None) -> torch.Tensor:
        device, mask = batch.input_ids.device, batch.attention_mask
        before_pass(device)
        with torch.autocast(device.type, self.compute_dtype, enabled=self.compute_dtype != torch.float32):
            hidden = self.model(**model_inputs(self.reading, batch.input_ids, mask))[0]
        features = pool(self.reading, hidden.float(), mask, batch.example_indices, batch.label_indices % mask.shape[1])
        weight, bias = self.head()
        assert batch.constants is not None
        return self._likelihoods(features @ weight + bias, batch.constants, self._prior)

    def merged(self) -> Backbone:
        """Return the trained encoder, with any adapter merged into it. Training cannot go on after this."""
        return replace(self.backbone, model=self.model.merge_and_unload()) if self.has_adapter else self.backbone


def _with_adapter(model: Any, spec: Spec) -> Any:
    import peft

    lora = spec.lora
    linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    all_linear = [name for name in linears if not name.startswith("pooler.")]
    targets = all_linear if lora.targets == ("all-linear",) else list(lora.targets)
    torch.manual_seed(spec.seed)
    try:
        config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, lora_dropout=lora.dropout, target_modules=targets)
        return peft.get_peft_model(model, config)
    except ValueError as error:
        raise InputError("Unknown LoRA target", summarise(error), "Leave lora.targets unset.") from None

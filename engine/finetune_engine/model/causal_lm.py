"""The module that strategies wrap: a micro-batch in, its summed loss out."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch

from finetune_engine.contract.spec import ForwardPath
from finetune_engine.model.batch import MicroBatch
from finetune_engine.model.ops import attention
from finetune_engine.model.ops.linear_cross_entropy import chunked_loss, summed_cross_entropy
from finetune_engine.model.ops.recomputation import remaking
from finetune_engine.model.ops.trainable_tokens import stored_weight


class SummedLoss(torch.nn.Module):
    """The sum, not the mean: only the whole step knows how many trained tokens to divide by."""

    def __init__(self, model: Any, compute_dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.compute_dtype = model, compute_dtype
        self.text_config = model.config.get_text_config()
        self.path: ForwardPath = "plain"
        self.remakes = False
        self._own_attention = self.text_config._attn_implementation

    @property
    def device(self) -> torch.device:
        return stored_weight(self.model.get_output_embeddings()).device

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules():
            if _computes_otherwise_in_training(module):
                module.training = False
        return self

    def take(self, path: ForwardPath) -> None:
        self.path = path
        self.text_config._attn_implementation = attention.NAME if path == "packed" else self._own_attention

    def forward(self, batch: MicroBatch | Callable[[], None]) -> torch.Tensor | None:
        """A function is simply called: FSDP gathers the head and embeddings only for the length of this call."""
        with torch.autocast(self.device.type, self.compute_dtype, enabled=self.compute_dtype != torch.float32):
            return self._loss(batch) if isinstance(batch, MicroBatch) else batch()

    def run(self, batch: MicroBatch) -> Any:
        """The model's own output."""
        inputs = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask, "use_cache": False}
        if batch.pack is None:
            return self.model(**inputs)
        with attention.attending_within(batch.pack):
            return self.model(**inputs, position_ids=batch.position_ids)

    def run_to_head(self, batch: MicroBatch) -> tuple[torch.Tensor, Any]:
        """What the head would be given at the trained places, and the model's output when it is given nothing."""
        with _intercepted(self.model.get_output_embeddings()) as given:
            output = self.run(batch)
        (hidden,) = given
        return hidden.flatten(0, 1).index_select(0, batch.places), output

    def _loss(self, batch: MicroBatch) -> torch.Tensor:
        if self.path == "plain":
            output = self.run(batch)
            loss = summed_cross_entropy(output.logits.flatten(0, 1).index_select(0, batch.places), batch.targets)
        else:
            with remaking() if self.remakes else contextlib.nullcontext():
                hidden, output = self.run_to_head(batch)
            loss = chunked_loss(self.model.get_output_embeddings(), self.text_config, hidden, batch.targets)
        # A mixture of experts has one where its config asks for router logits. It is a mean, hence the count.
        if self.training and (router_loss := getattr(output, "aux_loss", None)) is not None:
            loss = loss + router_loss * self.text_config.router_aux_loss_coef * (batch.targets >= 0).sum()
        return loss


@contextlib.contextmanager
def _intercepted(head: torch.nn.Module) -> Iterator[list[torch.Tensor]]:
    given = []

    def keep(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
        given.append(inputs[0])
        return inputs[0][:, :0].detach()

    with head.register_forward_pre_hook(keep):
        yield given


def _computes_otherwise_in_training(module: torch.nn.Module) -> bool:
    """A router adds jitter, which cannot just be zeroed: Phi-MoE also takes it as a threshold.

    Gemma 3n's AltUp clips its layers' weights directly, which passes an adapter by and fails on packed ones.
    """
    return any("jitter" in name for name in vars(module)) or "AltUp" in type(module).__name__

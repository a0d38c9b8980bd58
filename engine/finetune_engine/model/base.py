"""What the training loop needs of a model, whether that is a causal language model or an encoder."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import torch
import transformers

from finetune_engine.contract.spec import ForwardPath
from finetune_engine.model.batch import MicroBatch
from finetune_engine.model.layer_split import LayerSplit
from finetune_engine.model.ops.fused_lora import FusedLora
from finetune_engine.model.ops.kernel import Kernel
from finetune_engine.model.overflow import Fp32Parts

if TYPE_CHECKING:
    import peft

PACKING = "sequence packing"
CHUNKED_LOSS = "chunked cross-entropy"
FUSED_LORA = "fused LoRA"
RECOMPUTATION = "selective recomputation"
TILING = "tiling"
DECODING_GRAPHS = "CUDA graphs"


@dataclass(frozen=True)
class ForwardMode:
    """Which optimisations the forward pass uses. They change time and memory, never the result.

    `packed` has no padding, and computes shared prefixes once. `padded` has padded rows. Both run the head in chunks,
    on trained tokens only. `plain` is the model's own forward.
    """

    path: ForwardPath = "plain"
    fused_lora: bool = False
    selective_recomputation: bool = False
    kernels: tuple[Kernel, ...] = ()
    tile_tokens: int = 0
    decoding_graphs: bool = False

    def describe(self) -> list[str]:
        """Return the names of the optimisations in use."""
        features = {
            PACKING: self.path == "packed",
            CHUNKED_LOSS: self.path != "plain",
            FUSED_LORA: self.fused_lora,
            RECOMPUTATION: self.selective_recomputation,
            TILING: self.tile_tokens > 0,
            DECODING_GRAPHS: self.decoding_graphs,
        }
        return [name for name, is_on in features.items() if is_on] + [kernel.name for kernel in self.kernels]

    def with_kernels(self, kernels: Sequence[Kernel]) -> Self:
        """Return this mode with more kernels, and without the ones that they replace."""
        replaced = [old for kernel in kernels for old in kernel.replaces]
        return replace(self, kernels=tuple(one for one in (*self.kernels, *kernels) if one not in replaced))


REFERENCE_MODE = ForwardMode()
"""The model as transformers and peft run it. The probe compares every other mode with this one."""


class Model(torch.nn.Module):
    """Wraps a transformers model, with or without an adapter. Its `forward` is `token_logprobs`."""

    def __init__(self, model: "transformers.PreTrainedModel | peft.PeftModel", compute_dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.compute_dtype = compute_dtype
        self.text_config = model.config.get_text_config()
        self.mode = REFERENCE_MODE
        self.fused_lora = FusedLora(model)
        self.fp32_parts = Fp32Parts(model)
        self.split: LayerSplit | None = None
        """In a pipeline, this rank's share of the layers. All the ranks must then be given the same tokens."""

    @property
    def has_adapter(self) -> bool:
        return hasattr(self.model, "peft_config")

    def trainable_parameters(self) -> dict[str, torch.nn.Parameter]:
        """Return the parameters that this rank trains, under the names that they have in a checkpoint."""
        trained = {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}
        return self.split.held(trained) if self.split else trained

    def token_logprobs(self, batch: MicroBatch, token_weights: torch.Tensor | None = None) -> torch.Tensor:
        """Return the log-probability of each of the batch's labels, in fp32. Shape [trained tokens].

        Give `token_weights` [trained tokens] if the loss will be a multiple of `(token_weights * logprobs).sum()`. A
        head that is trained then takes its gradient in the same pass.
        """
        logprobs: torch.Tensor = self(batch, token_weights)  # Through the module's hooks, which FSDP relies on.
        return logprobs

    def upcast_overflowing_modules(self, batches: Iterable[MicroBatch]) -> bool:
        """Run batches, and have the modules that overflow fp16 on them use fp32. Return whether there were new ones."""
        return False

    def take_router_loss(self) -> torch.Tensor | None:
        """Return the load-balancing loss, per token, of the last training pass. Only a mixture of experts has one."""
        return None

"""The model that a method trains, and the form in which it is saved."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from finetune_engine.contract.errors import FinetuneError
from finetune_engine.contract.spec import Spec
from finetune_engine.data.render import Renderer
from finetune_engine.model.causal_lm import SummedLoss
from finetune_engine.model.facts import load_config
from finetune_engine.model.files import fetch_weights
from finetune_engine.model.linears import peft_targets
from finetune_engine.model.load import DTYPES, load_weights, storage_dtype, switch_off_dropout
from finetune_engine.model.ops.lora_linear import fuse_adapters
from finetune_engine.model.ops.trainable_tokens import avoid_matrix_copies
from finetune_engine.model.save import save_model
from finetune_engine.util.progress import Progress


@dataclass(frozen=True)
class Trainee:
    loss: SummedLoss
    renderer: Renderer
    stop_ids: list[int]
    restore_dropout: Callable[[Any], None]

    @classmethod
    def load(
        cls, spec: Spec, renderer: Renderer, end_ids: list[int], device: torch.device | None, progress: Progress
    ) -> Self:
        """`end_ids` are the tokens that the data's replies end with."""
        files = fetch_weights(spec, progress)
        config = load_config(spec, files)
        restore_dropout = switch_off_dropout(config)
        model = load_weights(spec, str(files.path), config, storage_dtype(spec), device, progress)
        checkpoint_layers(model, spec)
        new_ends = [token for token in end_ids if token not in renderer.stop_ids]
        if spec.method != "full":
            model = with_adapter(model, spec, new_ends)
            if spec.forward != "plain":
                fuse_adapters(model)
        if spec.has_bf16_weights and spec.gradient_sum == "fp32" and spec.strategy != "fsdp":
            for parameter in model.parameters():
                parameter.grad_dtype = torch.float32
        torch.backends.cuda.matmul.allow_tf32 = spec.precision == "tf32"
        loss = SummedLoss(model, DTYPES[spec.precision]).train()
        return cls(loss, renderer, renderer.stop_ids + new_ends, restore_dropout)

    def trainable(self) -> dict[str, torch.nn.Parameter]:
        return {name: parameter for name, parameter in self.loss.model.named_parameters() if parameter.requires_grad}

    def embedding_ids(self) -> set[int]:
        return {id(module.weight) for module in self.loss.modules() if isinstance(module, torch.nn.Embedding)}

    def state_to_save(self) -> dict[str, torch.Tensor]:
        model = self.loss.model
        state = model.state_dict(keep_vars=True)
        return {
            name: tensor for name, tensor in state.items() if tensor.requires_grad or not hasattr(model, "peft_config")
        }

    def save(self, folder: Path, state: dict[str, torch.Tensor] | None) -> None:
        """Weights for transformers or an adapter for peft, set to stop where the trained replies do."""
        model = self.loss.model
        generation = copy.deepcopy(model.generation_config)
        generation.eos_token_id = self.stop_ids
        if hasattr(model, "peft_config"):
            model.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
        else:
            save_model(model, folder, state, self.restore_dropout)
        generation._from_model_config = False
        generation.to_json_file(folder / "generation_config.json")
        self.renderer.tokenizer.save_pretrained(folder)


def with_adapter(model: Any, spec: Spec, new_ends: list[int]) -> Any:
    import peft  # Full fine-tuning starts sooner without it.

    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=spec.lora.rank,
        lora_alpha=spec.lora.alpha,
        lora_dropout=spec.lora.dropout,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        trainable_token_indices=_output_rows(model, new_ends),
        **peft_targets(model, spec.lora.targets),
    )
    adapted = peft.get_peft_model(model, config, revision=spec.revision)
    avoid_matrix_copies(adapted)
    adapted.peft_config["default"].base_model_name_or_path = spec.model
    draw = torch.Generator().manual_seed(spec.seed)
    for name, parameter in adapted.named_parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
        if "lora_A" in name:  # Drawn again, since peft has rounded it to whatever dtype the base is in just now.
            parameter.data.copy_(torch.nn.init.kaiming_uniform_(torch.empty(parameter.shape), 5**0.5, generator=draw))
    return adapted


def _output_rows(model: Any, tokens: list[int]) -> dict[str, list[int]] | None:
    """Rows of the output head for the adapter to train as well.

    A base model may carry a chat template whose end token it never saw. That token's row is then much like every
    other unused one, and no change to the layers before it could make the model pick it.
    """
    if not tokens:
        return None
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    owner = embedding if head.weight is embedding.weight else head
    return {name: tokens for name, module in model.named_modules() if module is owner}


def checkpoint_layers(model: Any, spec: Spec) -> None:
    if not spec.activation_checkpointing:
        return
    if not model.supports_gradient_checkpointing:
        cause = f"{type(model).__name__} does not support it."
        raise FinetuneError("No activation checkpointing", cause, "Set activation_checkpointing=false.")
    # transformers is renaming it.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    for layer in layers[spec.checkpointed_layers(len(layers)) :]:
        layer.gradient_checkpointing = False

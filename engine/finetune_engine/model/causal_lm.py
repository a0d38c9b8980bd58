"""A causal language model, reduced to what training and scoring need of it: the log-probabilities of tokens."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import torch
import transformers
from torch.utils._pytree import tree_map_only
from transformers.utils import ModelOutput

from finetune_engine.hardware.device import before_pass
from finetune_engine.model.base import ForwardMode, Model
from finetune_engine.model.batch import MicroBatch
from finetune_engine.model.layer_split import Value
from finetune_engine.model.ops.attention import PACKED_ATTENTION, use_layout
from finetune_engine.model.ops.linear_cross_entropy import (
    chunked_logprobs,
    label_logprobs,
    scale_logits,
    tokens_per_chunk,
)
from finetune_engine.model.ops.recomputation import selective_recomputation
from finetune_engine.model.ops.recurrent import LAYOUT_ARGUMENT, allow_packing
from finetune_engine.model.ops.tiling import tiled
from finetune_engine.model.ops.trainable_tokens import stored_weight
from finetune_engine.model.structure.adapter_names import AdapterNames
from finetune_engine.model.weights.streaming import LayerStream

if TYPE_CHECKING:
    import peft


class CausalLM(Model):
    """Wraps a transformers model, with or without an adapter, and runs it in a chosen forward mode and precision."""

    ENTRY_POINTS = ("logits", "hidden_states", "token_predictions", "next_token_logits", "generate")
    """The methods besides `forward` that run the model. FSDP must be told of them, to gather the weights first."""

    def __init__(
        self,
        model: "transformers.PreTrainedModel | peft.PeftModel",
        compute_dtype: torch.dtype,
        original_dropout: dict[str, float] | None = None,
        adapter_names: AdapterNames | None = None,
    ) -> None:
        """`original_dropout` holds the config's dropout rates, which are zero in memory and are saved again."""
        super().__init__(model, compute_dtype)
        self.original_dropout = original_dropout or {}
        self.adapter_names = adapter_names or AdapterNames()
        self.layer_stream: LayerStream | None = getattr(model, "layer_stream", None)
        self.device = stored_weight(self.head).device
        """Where the model computes. FSDP sets it, since its weights may wait on the host."""
        self.is_sharded = False
        """Whether other ranks hold some of the weights, and so must run a pass whenever this one does."""
        self._has_recurrent_layers = allow_packing(model)
        self._own_attention = self.text_config._attn_implementation
        self._router_loss: torch.Tensor | None = None
        self._installed_kernels = contextlib.ExitStack()

    @property
    def head(self) -> torch.nn.Module:
        head: torch.nn.Module = self.model.get_output_embeddings()
        return head

    def of_each_stage(self, value: Value) -> list[Value]:
        """Return the value that each stage of a pipeline has. A model that is not split has one stage."""
        return self.split.link.all_gather(value) if self.split else [value]

    def set_forward_mode(self, mode: ForwardMode) -> None:
        """Switch the model to a mode. If a kernel cannot be installed, the model is left in that mode without any."""
        self._installed_kernels.close()
        if self.has_adapter and mode.fused_lora != self.mode.fused_lora:
            self.fused_lora.set_enabled(mode.fused_lora)
        self.text_config._attn_implementation = PACKED_ATTENTION if mode.path == "packed" else self._own_attention
        self.mode = replace(mode, kernels=(), tile_tokens=0)
        with contextlib.ExitStack() as installed:
            for kernel in mode.kernels:
                installed.enter_context(kernel.installed(self.model))
            if mode.tile_tokens:
                installed.enter_context(tiled(self.model, mode.tile_tokens))
            self._installed_kernels = installed.pop_all()
        self.mode = mode

    @contextlib.contextmanager
    def deterministic_training(self) -> Iterator[None]:
        """Run as in training, with activation checkpointing but without dropout, so that passes can be compared."""
        self.train()
        for module in self.modules():
            if isinstance(module, torch.nn.Dropout):
                module.eval()
        try:
            yield
        finally:
            self.take_router_loss()
            self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules():
            if _must_stay_in_eval_mode(module):
                module.training = False
        return self

    def forward(self, batch: MicroBatch, token_weights: torch.Tensor | None = None) -> torch.Tensor:
        with self._autocast():
            if self.mode.path == "plain":
                return label_logprobs(self._trained_logits(batch), batch.labels)
            with selective_recomputation() if self.mode.selective_recomputation else contextlib.nullcontext():
                hidden_states = self._trained_hidden_states(batch)
            tile_tokens = self.mode.tile_tokens
            return chunked_logprobs(
                self.head, self.text_config, hidden_states, batch.labels, token_weights, tile_tokens
            )

    @torch.no_grad()
    def upcast_overflowing_modules(self, batches: Iterable[MicroBatch]) -> bool:
        if self.compute_dtype != torch.float16:
            return False
        mode = self.mode
        was_training = self.training
        known = len(self.fp32_parts.paths)
        self.set_forward_mode(replace(mode, fused_lora=False, kernels=()))
        try:
            with self.eval().fp32_parts.watching():
                for batch in batches:
                    self.token_logprobs(batch)
            for paths in self.of_each_stage(list(self.fp32_parts.paths)):
                self.fp32_parts.extend(paths)
        finally:
            self.train(was_training)
            kernels = (one for one in mode.kernels if one.applies_to(self.model, self.device, self.compute_dtype))
            self.set_forward_mode(replace(mode, kernels=tuple(kernels)))
        return len(self.fp32_parts.paths) > known

    def take_router_loss(self) -> torch.Tensor | None:
        loss = self._router_loss
        self._router_loss = None
        return loss

    @torch.no_grad()
    def token_predictions(self, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the labels' log-probabilities, and the argmax predictions for them. Both are [trained tokens]."""
        with self._autocast():
            if self.mode.path == "plain":
                logits = self._trained_logits(batch)
                return label_logprobs(logits, batch.labels.to(logits.device)), logits.argmax(-1)
            logprobs = []
            argmax_ids = []
            size = tokens_per_chunk(self.text_config, self.device, self.mode.tile_tokens)
            chunks = zip(self._trained_hidden_states(batch).split(size), batch.labels.split(size), strict=True)
            for hidden_states, labels in chunks:
                logits = scale_logits(self.text_config, self.head(hidden_states))
                logprobs.append(label_logprobs(logits, labels))
                argmax_ids.append(logits.argmax(-1))
            return torch.cat(logprobs), torch.cat(argmax_ids)

    def logits(self, batch: MicroBatch) -> torch.Tensor:
        """Return the model's own logits at every position. Shape [rows, length, vocab]."""
        with self._autocast():
            logits: torch.Tensor = self._run(batch).logits
            return logits

    def hidden_states(self, batch: MicroBatch) -> torch.Tensor:
        """Return the head's input at the batch's label positions. Shape [trained tokens, hidden]."""
        with self._autocast():
            return self._trained_hidden_states(batch)

    def next_token_logits(self, batch: MicroBatch) -> torch.Tensor:
        """Return the logits at the batch's label positions, in fp32. Shape [positions, vocab]."""
        with self._autocast():
            return scale_logits(self.text_config, self.head(self._trained_hidden_states(batch))).float()

    def generate(self, **options: object) -> torch.Tensor:
        """Run transformers' `generate` with these options alone, and return the ids. Shape [rows, length]."""
        model = self.model.get_base_model() if self.has_adapter else self.model
        mode = self.mode
        # The model's own settings may hold a repetition penalty, which would count against the end token.
        own_settings = model.generation_config
        model.generation_config = transformers.GenerationConfig()
        self.set_forward_mode(ForwardMode(fused_lora=mode.fused_lora))
        try:
            with (
                self._autocast(),
                self.fused_lora.casting_once(),
                model.register_forward_pre_hook(self._before_generation_pass, with_kwargs=True),
            ):
                output_ids: torch.Tensor = model.generate(**options)
                return output_ids
        finally:
            model.generation_config = own_settings
            self.set_forward_mode(mode)

    def _before_generation_pass(self, _: torch.nn.Module, args: object, kwargs: dict[str, object]) -> tuple[Any, Any]:
        """transformers sends each pass's inputs to where the first weight waits, which offloading makes the host."""
        before_pass(self.device)
        return args, tree_map_only(torch.Tensor, lambda one: one.to(self.device) if one.is_cpu else one, kwargs)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.compute_dtype, enabled=self.compute_dtype != torch.float32)

    def _run(self, batch: MicroBatch) -> ModelOutput:
        before_pass(self.device)
        layout = batch.attention_layout
        for_recurrent_layers = {LAYOUT_ARGUMENT: layout} if layout and self._has_recurrent_layers else {}
        with use_layout(layout) if layout else contextlib.nullcontext():
            output = self.model(**batch.model_inputs(), **for_recurrent_layers, use_cache=False)
        if self.training and (aux_loss := getattr(output, "aux_loss", None)) is not None:
            self._router_loss = aux_loss * self.text_config.router_aux_loss_coef
        return output

    def _trained_logits(self, batch: MicroBatch) -> torch.Tensor:
        logits: torch.Tensor = self._run(batch).logits.flatten(0, 1)
        return logits.index_select(0, batch.label_indices.to(logits.device))

    def _trained_hidden_states(self, batch: MicroBatch) -> torch.Tensor:
        with _captured_input(self.head) as captured:
            self._run(batch)
        (hidden_states,) = captured
        return hidden_states.flatten(0, 1).index_select(0, batch.label_indices)


@contextlib.contextmanager
def _captured_input(head: torch.nn.Module) -> Iterator[list[torch.Tensor]]:
    """Collect what the model passes to its head, and give the head no tokens instead, so that it makes no logits."""
    captured = []

    def capture(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
        captured.append(inputs[0])
        return inputs[0][:, :0].detach()

    with head.register_forward_pre_hook(capture):
        yield captured


def _must_stay_in_eval_mode(module: torch.nn.Module) -> bool:
    """Return whether a module would compute something else in training mode than it does at inference.

    A router adds jitter, which cannot just be set to zero, because Phi-MoE also takes it as a threshold. Gemma 3n's
    AltUp clips its layers' weights directly, which bypasses an adapter and fails on quantised weights.
    """
    return any("jitter" in name for name in vars(module)) or "AltUp" in type(module).__name__

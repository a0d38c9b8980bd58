"""Decides whether a model can be written as GGUF, and translates its transformers config into GGUF metadata."""

from dataclasses import dataclass
from typing import Self

import gguf
from transformers import PreTrainedConfig

from finetune_engine.contract.errors import InputError

_FAMILIES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}


def unsupported(cause: str) -> InputError:
    """Return the error for a model that this exporter cannot write. It sends the user to llama.cpp's converter."""
    return InputError(
        "This model cannot be written as GGUF here",
        cause,
        "Export it with `--format merged --out merged`. Then, in a checkout of llama.cpp with its own environment, "
        "run `python convert_hf_to_gguf.py merged --outtype f16`.",
    )


@dataclass(frozen=True)
class Architecture:
    """A model's config, with the family of models that llama.cpp runs it as."""

    config: PreTrainedConfig
    family: gguf.MODEL_ARCH

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Self:
        """Return the architecture, or raise if llama.cpp would compute something else than transformers does."""
        if config.model_type not in _FAMILIES:
            raise unsupported(f"It is a {config.model_type} model; Llama, Mistral, Qwen2 and Qwen3 are supported.")
        architecture = cls(config, _FAMILIES[config.model_type])
        rope_types = ("default", "linear", "llama3") if architecture.is_llama else ("default", "linear")
        if architecture.rope_type not in rope_types:
            raise unsupported(f"It scales its rotary positions by the method '{architecture.rope_type}'.")
        if config.hidden_act != "silu":
            raise unsupported(f"Its activation is {config.hidden_act}, where llama.cpp would use silu.")
        if config.model_type == "qwen3" and config.attention_bias:
            raise unsupported("It has attention biases, which Qwen3 models do not have in llama.cpp.")
        if config.model_type == "qwen2" and architecture.head_dim * config.num_attention_heads != config.hidden_size:
            raise unsupported("Its heads do not add up to its hidden size, as Qwen2's do in llama.cpp.")
        return architecture

    @property
    def name(self) -> str:
        return gguf.MODEL_ARCH_NAMES[self.family]

    @property
    def is_llama(self) -> bool:
        return self.family == gguf.MODEL_ARCH.LLAMA

    @property
    def head_dim(self) -> int:
        return int(getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads)

    @property
    def rope_type(self) -> str:
        return str(self.config.rope_parameters.get("rope_type", "default"))

    @property
    def rope_base(self) -> float:
        return float(self.config.rope_parameters["rope_theta"])

    @property
    def context_length(self) -> int:
        """The length up to which llama.cpp agrees with transformers. It has no sliding window for these families."""
        max_positions = int(self.config.max_position_embeddings)
        window = getattr(self.config, "sliding_window", None)
        layer_types = getattr(self.config, "layer_types", None)
        if window and (not layer_types or "sliding_attention" in layer_types):
            return min(max_positions, int(window))
        return max_positions

    def notices(self) -> list[str]:
        if self.context_length == self.config.max_position_embeddings:
            return []
        return [
            f"llama.cpp ignores this model's sliding window, so the context is set to {self.context_length:,} tokens."
        ]

    def write_metadata(self, writer: gguf.GGUFWriter) -> None:
        """Add the model's sizes and rotary settings to the file's metadata."""
        config = self.config
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(self.context_length)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self.head_dim)
        writer.add_value_length(self.head_dim)
        writer.add_rope_dimension_count(self.head_dim)
        writer.add_rope_freq_base(self.rope_base)
        if self.rope_type == "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(float(config.rope_parameters["factor"]))

"""Merges a LoRA adapter into its base weights for inference, in the layers where that changes no result."""

from collections import Counter

import torch

from finetune_engine.model.causal_lm import CausalLM


def set_merged(model: CausalLM, is_merged: bool) -> None:
    """Merge the adapter, or take it out again, in each layer whose weight is fp32 and is its own.

    A 16-bit or quantised weight would round much of the update away, and a tied one would change another layer. A
    streamed one would lose it at the next refill.
    """
    if not model.has_adapter or model.layer_stream:
        return
    from peft.tuners.lora import LoraLayer

    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    for layer in model.modules():
        if not isinstance(layer, LoraLayer) or layer.merged == is_merged:
            continue
        weight = getattr(layer.get_base_layer(), "weight", None)
        if type(weight) is torch.nn.Parameter and weight.dtype == torch.float32 and uses[id(weight)] == 1:
            if is_merged:
                layer.merge()
            else:
                layer.unmerge()

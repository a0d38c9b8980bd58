"""What a model's layers keep for the backward pass, read from its modules and config."""

from functools import partial
from typing import Any

import torch

from finetune_engine.contract.reports import LayerDims
from finetune_engine.model.linears import fused_experts, linear_groups, text_part


def describe_layer_dims(model: Any) -> LayerDims:
    config, hidden = model.config.get_text_config(), model.get_input_embeddings().weight.shape[1]
    layers, modules = config.num_hidden_layers, dict(model.named_modules())

    # Where layers differ, as Gemma 4's do, transformers refuses to give one value for them all.
    of_layers = list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]
    setting = partial(_setting, of_layers[0])
    widths = [_attention_widths(layer, hidden) for layer in of_layers]
    heads, queries, keys = (sum(column) // len(widths) for column in zip(*widths, strict=True))
    normed = {True: 0, False: 0}
    for path, module in modules.items():
        if "Norm" in type(module).__name__:
            is_fused = isinstance(module, torch.nn.LayerNorm | torch.nn.RMSNorm)
            normed[is_fused] += {"q_norm": queries, "k_norm": keys}.get(path.rpartition(".")[2], hidden)

    experts = fused_experts(model)
    chosen = setting("num_experts_per_tok", "moe_topk", "top_k", default=2) if experts else 0
    active = sum(p.numel() * chosen // len(p) for p in experts)
    dense = [group for group in linear_groups(text_part(model)) if not group.is_in_attention]
    inner = sum(g.inputs * g.count for g in dense if g.outputs == hidden and g.inputs != hidden)
    is_gated = bool(experts) or sum(g.outputs * g.count for g in dense if g.inputs == hidden) >= 2 * inner
    return LayerDims(
        heads=heads,
        query_width=queries,
        key_width=keys,
        inner_width=(inner + active // (3 * hidden)) // layers,
        is_gated=is_gated,
        activation_copies=_copies_kept_by(
            setting("hidden_activation", "hidden_act", "activation_function", default="")
        ),
        fused_norm_width=normed[True] // layers,
        plain_norm_width=normed[False] // layers,
        has_plain_pre_norms=not normed[True]
        and any(path.endswith("input_layernorm") and "RMS" in type(m).__name__ for path, m in modules.items()),
        holds_scores=bool(getattr(config, "attn_logit_softcapping", None))
        or any(hasattr(module, "sinks") for module in modules.values())
        or config._attn_implementation == "eager",
        experts_a_token=chosen,
        idle_parameters=sum(p.numel() for p in experts) - active,
    )


def _setting(config: Any, *names: str, default: Any) -> Any:
    found = (getattr(config, name, None) for name in names)
    return next((value for value in found if value and isinstance(value, int | str)), default)


def _attention_widths(config: Any, hidden: int) -> tuple[int, int, int]:
    """The number of heads, and the widths of the queries and of the keys."""
    heads = _setting(config, "num_attention_heads", default=0)
    head_size = _setting(config, "head_dim", default=hidden // max(1, heads))
    return heads, heads * head_size, _setting(config, "num_key_value_heads", default=heads) * head_size


def _copies_kept_by(activation: str) -> int:
    """One for a single kernel such as SiLU; more for a formula such as GPT-2's GELU."""
    from transformers.activations import ACT2FN

    kept: dict[int, torch.Tensor] = {}
    probe = torch.ones(64, requires_grad=True)
    recording = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.setdefault(t.data_ptr(), t), lambda t: t)
    with torch.enable_grad(), recording:
        ACT2FN[activation if activation in ACT2FN else "silu"](probe * 1)
    return sum(tensor.numel() == 64 for tensor in kept.values())

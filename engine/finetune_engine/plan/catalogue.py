"""These functions say which suggested models fit a machine, from the catalogue's shapes, with nothing downloaded."""

from finetune_engine.contract.presets import CatalogueModel
from finetune_engine.contract.reports import LayerDims, LinearGroup, ModelFacts
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware import Machine
from finetune_engine.plan.recommend import most_thorough_option


def best_fit(entry: CatalogueModel, machine: Machine) -> str | None:
    """Return the name of the most thorough set-up that fits, if any does."""
    best = most_thorough_option(Spec.request({"model": entry.name}), machine, facts_of(entry))
    return best.name if best else None


def facts_of(entry: CatalogueModel) -> ModelFacts:
    """Return the facts of a catalogue model. They are all laid out like Llama."""
    hidden, inner, layers, heads, key_heads, head_size, vocab = entry.shape
    queries = heads * head_size
    keys = key_heads * head_size
    shapes = {
        "self_attn.q_proj": (hidden, queries),
        "self_attn.k_proj": (hidden, keys),
        "self_attn.v_proj": (hidden, keys),
        "self_attn.o_proj": (queries, hidden),
        "mlp.gate_proj": (hidden, inner),
        "mlp.up_proj": (hidden, inner),
        "mlp.down_proj": (inner, hidden),
    }
    embeddings = vocab * hidden * (1 if entry.tie_word_embeddings else 2)
    return ModelFacts(
        name=entry.name,
        revision=None,
        architecture="LlamaForCausalLM",
        parameters=embeddings + layers * sum(inputs * outputs for inputs, outputs in shapes.values()),
        embedding_parameters=embeddings,
        layers=layers,
        hidden_size=hidden,
        vocab_size=vocab,
        context_length=None,
        linears=[
            LinearGroup(name=name, inputs=inputs, outputs=outputs, count=layers, can_be_quantised=True)
            for name, (inputs, outputs) in shapes.items()
        ],
        layer_dims=LayerDims(
            heads=heads, query_width=queries, key_width=keys, inner_width=inner, plain_norm_width=2 * hidden
        ),
        is_tied=entry.tie_word_embeddings,
    )

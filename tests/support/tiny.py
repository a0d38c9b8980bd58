"""Tiny real models and tokenizers, built on the spot."""

import csv
import json

import tokenizers
import torch
import transformers

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
COLOURS = {"grass": "green", "the sky": "blue", "snow": "white", "coal": "black as night", "a lemon": "yellow"}
PAIRS = [
    (f"{opening} {thing}?", colour)
    for opening in ("What colour is", "Tell me, what is the colour of", "Colour of", "So what colour would you call")
    for thing, colour in COLOURS.items()
]

_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = _SIZES | {"num_key_value_heads": 2}
ARCHITECTURES = {
    "llama": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 8},
    "qwen2": _GROUPED | {"tie_word_embeddings": True},
    "qwen3": _GROUPED | {"head_dim": 16},
    "gemma2": _GROUPED
    | {"head_dim": 16, "sliding_window": 8, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "phi3": _GROUPED,
    "mixtral": _GROUPED | {"num_local_experts": 4},
    "cohere": _GROUPED,
    "lfm2": _GROUPED | {"layer_types": ["conv", "full_attention"]},
    "bloom": {"hidden_size": 64, "n_layer": 2, "n_head": 4},
    "gpt_neox": _SIZES,
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4},
}


def build_tokenizer(template=CHATML, markers=("<|im_start|>", "<|im_end|>"), eos="<|im_end|>", adds_bos=False):
    """Byte-level BPE, so that any text survives a round trip."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=380 + len(markers),
        special_tokens=list(dict.fromkeys(["<s>", "</s>", eos, *markers])),
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(["user", "assistant", *(text for pair in PAIRS for text in pair)], trainer)
    if adds_bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=eos, pad_token=eos, chat_template=template
    )


def build_model(folder, architecture="llama", tokenizer=None, dtype=torch.float32, **overrides):
    tokenizer = tokenizer or build_tokenizer()
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    options = {"vocab_size": len(tokenizer), "max_position_embeddings": 256, "initializer_range": 0.1, **ids}
    config = transformers.AutoConfig.for_model(architecture, **options | ARCHITECTURES[architecture] | overrides)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_csv(path, rows, header=("question", "answer")):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path

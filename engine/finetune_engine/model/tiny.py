"""A tiny chat model with random weights, built on the spot for the task in `tiny_task`.

It is a real transformers folder, so it takes the same path as a downloaded model.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from finetune_engine.model.tiny_task import PAIRS

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CONFIG = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    # LoRA leaves the head frozen. At the usual 0.02, its logits could not grow far enough apart for the loss to fall.
    "initializer_range": 0.1,
}


def build_tokenizer(
    template: str | None = CHATML,
    markers: Sequence[str] = ("<|im_start|>", "<|im_end|>"),
    eos: str = "<|im_end|>",
) -> transformers.PreTrainedTokenizerFast:
    """Return a tokenizer trained on `PAIRS`. It is a byte-level BPE, so any other text survives a round trip too."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=380 + len(markers),
        special_tokens=list(dict.fromkeys(["<s>", "</s>", eos, *markers])),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(["user", "assistant", *(text for pair in PAIRS for text in pair)], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=eos, pad_token=eos, chat_template=template
    )


def build_model(folder: Path, **overrides: object) -> Path:
    """Write a two-layer Llama and its tokenizer to `folder`, and return that folder.

    The weights are seeded. `overrides` replace fields of the model's config.
    """
    tokenizer = build_tokenizer()
    config = transformers.LlamaConfig(
        **{"vocab_size": len(tokenizer), **_CONFIG, **overrides},
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder

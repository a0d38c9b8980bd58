"""Model shapes and text that need no network."""

import pydoc_data.topics
import sysconfig
from pathlib import Path

import transformers

SMOLLM2_135M = transformers.LlamaConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    tie_word_embeddings=True,
)
QWEN2_05B = transformers.Qwen2Config(
    vocab_size=151936,
    hidden_size=896,
    intermediate_size=4864,
    num_hidden_layers=24,
    num_attention_heads=14,
    num_key_value_heads=2,
    tie_word_embeddings=True,
)


def code() -> str:
    """The top level of Python's standard library."""
    return "".join(path.read_text("utf-8") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))


def prose() -> list[str]:
    """The distinct paragraphs of the language reference that comes with Python."""
    text = "\n\n".join(pydoc_data.topics.topics.values())
    return [paragraph for paragraph in dict.fromkeys(text.split("\n\n")) if len(paragraph) > 80]

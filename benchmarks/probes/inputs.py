"""The models and the data that probes train on."""

import random
import string
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch

import offline
from probes.probe import Context, SkipError
from support import large_models, tiny

BATCH_SIZE = 16
_CONFIGS = {"0.5B": offline.QWEN2_05B, "1B": offline.LLAMA32_1B, "8B": offline.LLAMA3_8B} | large_models.CONFIGS
_BYTES_TO_DRAW_8B = 36 * 2**30
"""Room for the drawn weights and a converted copy."""
_TEMPLATE_TOKENS = 32
_DRY_RUN_SIZES = {"vocab_size": 512, "max_position_embeddings": 2048}


def tiny_model_and_data(context: Context) -> tuple[Path, Path]:
    """Write a tiny Llama, and twenty questions about colours."""
    model = tiny.build_model(context.folder / "model")
    return model, tiny.write_csv(context.folder / "colours.csv", tiny.PAIRS)


def weightless_model(context: Context, size: str, layers: int | None = None) -> Path:
    """Write the config and a tokenizer of a real model's shape, for `random_weights` to fill in."""
    folder = context.folder / "model"
    config = _CONFIGS[size]
    if context.is_dry_run:
        sizes = _DRY_RUN_SIZES | (tiny.ARCHITECTURES | tiny.EXPERT_ARCHITECTURES)[config.model_type]
        config = type(config)(**sizes | {"tie_word_embeddings": config.tie_word_embeddings})
    elif size == "8B" and torch.cuda.mem_get_info()[1] < _BYTES_TO_DRAW_8B:
        raise SkipError("This GPU is too small to draw an 8B model's weights on.")
    large_models.save_config(config, folder, layers)
    tiny.build_tokenizer().save_pretrained(folder)
    safetensors.torch.save_file({}, folder / "model.safetensors")
    return folder


def full_length_data(context: Context, count: int, tokens: int) -> Path:
    """Write examples that are nearly all reply, and that fall just short of `tokens`."""
    generator = random.Random(0)
    replies = ("".join(generator.choices(string.digits, k=tokens - _TEMPLATE_TOKENS)) for _ in range(count))
    return offline.save_pairs(
        ((str(index), reply) for index, reply in enumerate(replies)), context.folder / "long.jsonl"
    )


def varied_data(
    context: Context, steps: int, draw_length: Callable[[random.Random], int], shared_length: int = 0
) -> Path:
    """Write one epoch of prose in which every example draws its own length, so that each step has new shapes.

    Every prompt starts with the same `shared_length` characters. The tokenizer gives about one token for a character.
    """
    text = "\n\n".join(offline.prose())
    generator = random.Random(0)
    shared = text[: shared_length // 50 if context.is_dry_run else shared_length]
    rows = []
    for _ in range(steps * BATCH_SIZE):
        length = draw_length(generator)
        if context.is_dry_run:
            length = 20 + length // 50
        start = generator.randrange(len(text) - length)
        middle = start + length // 2
        rows.append((shared + text[start:middle], text[middle : start + length]))
    return offline.save_pairs(rows, context.folder / "varied.jsonl")

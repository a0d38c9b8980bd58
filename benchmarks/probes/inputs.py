"""The models and the data that probes train on."""

import contextlib
import copy
import gc
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch
import transformers

import offline
from probes.probe import Context, SkipError
from support import tiny

BATCH_SIZE = 16
_CONFIGS = {"0.5B": offline.QWEN2_05B, "1B": offline.LLAMA32_1B, "8B": offline.LLAMA3_8B}
_BYTES_TO_DRAW_8B = 36 * 2**30
"""Room for the drawn weights and a converted copy."""
_REHEARSAL_SIZES = {"vocab_size": 512, "max_position_embeddings": 2048} | tiny.ARCHITECTURES["llama"]


def tiny_model_and_data(context: Context) -> tuple[Path, Path]:
    """Write a tiny Llama, and twenty questions about colours."""
    model = tiny.build_model(context.folder / "model")
    return model, tiny.write_csv(context.folder / "colours.csv", tiny.PAIRS)


def weightless_model(context: Context, size: str) -> Path:
    """Write the config and a tokenizer of a real model's shape, for `random_weights` to fill in."""
    folder = context.folder / "model"
    config = copy.deepcopy(_CONFIGS[size])
    if context.is_rehearsal:
        config = type(config)(tie_word_embeddings=config.tie_word_embeddings, **_REHEARSAL_SIZES)
    elif size == "8B" and torch.cuda.mem_get_info()[1] < _BYTES_TO_DRAW_8B:
        raise SkipError("This GPU is too small to draw an 8B model's weights on.")
    config.dtype = torch.bfloat16
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    config.save_pretrained(folder)
    tiny.build_tokenizer().save_pretrained(folder)
    safetensors.torch.save_file({}, folder / "model.safetensors")
    return folder


def varied_data(context: Context, steps: int, draw_length: Callable[[random.Random], int]) -> Path:
    """Write one epoch of prose in which every example draws its own length, so that each step has new shapes.

    A length is in characters, and the tokenizer gives about one token for each.
    """
    text = "\n\n".join(offline.prose())
    generator = random.Random(0)
    rows = []
    for _ in range(steps * BATCH_SIZE):
        length = draw_length(generator)
        if context.is_rehearsal:
            length = 20 + length // 50
        start = generator.randrange(len(text) - length)
        middle = start + length // 2
        rows.append((text[start:middle], text[middle : start + length]))
    return offline.save_pairs(rows, context.folder / "varied.jsonl")


@contextlib.contextmanager
def random_weights(device: str, on_load: Callable[[torch.nn.Module], None]) -> Iterator[None]:
    """Make `from_pretrained` take seeded bf16 weights that are drawn on the device, in place of reading files.

    transformers still converts and quantizes them. `on_load` gets the model once the drawn copy has been freed.
    """
    from_pretrained = transformers.PreTrainedModel.from_pretrained.__func__

    def load(cls: type[transformers.PreTrainedModel], path: str, **options: object) -> object:
        options["config"] = options.get("config") or transformers.AutoConfig.from_pretrained(path)
        options["use_kernels"] = False  # On a GPU, transformers would otherwise ask the Hub for them.
        torch.manual_seed(0)
        with torch.device(device):
            drawn = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(options["config"]), dtype="bfloat16")
        loaded = from_pretrained(cls, None, state_dict=drawn.state_dict(), **options)
        del drawn
        gc.collect()
        if device == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        model = loaded[0] if options.get("output_loading_info") else loaded
        model.name_or_path = model.config.name_or_path = str(path)
        on_load(model)
        return loaded

    with mock.patch.object(transformers.PreTrainedModel, "from_pretrained", classmethod(load)):
        yield

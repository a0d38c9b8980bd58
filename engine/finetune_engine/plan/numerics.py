"""The precision that suits a device."""

from finetune_engine.hardware import Box
from finetune_engine.plan.learning import Choices
from finetune_engine.reports import ModelFacts


def choose_numerics(choices: Choices, box: Box, model: ModelFacts) -> list[str]:
    """Returns warnings about what the user chose."""
    gpu = box.best_gpu
    if gpu is None:
        choices.choose("precision", "fp32", "16-bit arithmetic is slow on most CPUs.")
    elif gpu.has_bf16:
        choices.choose("precision", "bf16", "The card has bf16.")
    else:
        choices.choose("precision", "fp16", "The card has no bf16, so fp16 runs with a loss scaler.")
    return []

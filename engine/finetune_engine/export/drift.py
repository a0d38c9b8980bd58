"""Measures what it costs to merge a QLoRA adapter into the unquantised base, which it was not trained against."""

from functools import partial

import torch

from finetune_engine.contract.errors import FinetuneError
from finetune_engine.contract.events import format_number
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import Spec
from finetune_engine.data import split
from finetune_engine.data.loading import load_data
from finetune_engine.hardware.device import CPU, release_cached_memory, select_device
from finetune_engine.model.batch import TokenizedExample
from finetune_engine.model.causal_lm import CausalLM
from finetune_engine.model.load import load_model
from finetune_engine.model.placement import Placement
from finetune_engine.model.score import mean_token_loss, score
from finetune_engine.util.progress import Progress
from finetune_engine.util.units import plural

_MAX_TOKENS = 2**14
"""The merged model may have to run on the CPU, so only about this many tokens are scored."""


def drift_notices(merged: CausalLM, folder: RunFolder, spec: Spec, progress: Progress) -> list[str]:
    """Return a notice with the held-out loss before and after merging. This may move `merged` to a GPU."""
    if spec.method != "qlora":
        return []
    context = f"The adapter was trained on a {spec.quant.bits}-bit base and is merged into the unquantised one."
    try:
        _, data = load_data(spec, progress, folder)
        if not len(data.held_out):
            return [f"{context} The run holds nothing out, so the effect was not measured."]
        count = min(max(1, int(_MAX_TOKENS / data.held_out.lengths.mean())), len(data.held_out))
        examples = split.sample(data.held_out, count, spec.seed).tokenized(range(count))
        before = _loss_as_trained(folder, spec, examples, progress)
        release_cached_memory()
        after = _loss_as_merged(merged, spec, examples, progress)
    except FinetuneError as error:
        return [f"{context} The effect was not measured: {error.cause}"]
    except torch.OutOfMemoryError:
        return [f"{context} The effect was not measured, because too little of the GPU's memory is free."]
    losses = f"{format_number(before)} before merging and {format_number(after)} after"
    return [f"{context} Held-out loss on {plural(count, 'example')} is {losses}."]


def _loss_as_trained(folder: RunFolder, spec: Spec, examples: list[TokenizedExample], progress: Progress) -> float:
    model = load_model(spec, Placement.as_trained(spec, select_device()), progress, folder.model_dir)
    return mean_token_loss(score(model, spec, examples, partial(progress, "Measuring the loss before merging")))


def _loss_as_merged(model: CausalLM, spec: Spec, examples: list[TokenizedExample], progress: Progress) -> float:
    on_progress = partial(progress, "Measuring the loss after merging")
    try:
        return mean_token_loss(score(model.to(select_device()), spec, examples, on_progress))
    except torch.OutOfMemoryError:  # Not fitting the GPU is the usual reason for QLoRA.
        return mean_token_loss(score(model.to(CPU), spec, examples, on_progress))

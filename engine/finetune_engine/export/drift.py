"""What it costs to merge a QLoRA adapter into other weights than the rounded ones that it was trained against."""

from typing import Any

import torch

from finetune_engine.contract.errors import FinetuneError
from finetune_engine.contract.events import format_number
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.contract.spec import Spec
from finetune_engine.data import split
from finetune_engine.data.examples import Examples
from finetune_engine.data.loading import load_data
from finetune_engine.hardware.device import select_device
from finetune_engine.model.causal_lm import SummedLoss
from finetune_engine.model.facts import load_config
from finetune_engine.model.files import fetch_weights
from finetune_engine.model.load import DTYPES, load_weights
from finetune_engine.train.distributed.base import Strategy
from finetune_engine.train.scaler import LossScaler
from finetune_engine.train.stepper import Stepper
from finetune_engine.util.progress import Progress
from finetune_engine.util.units import plural

_TOKENS = 2**14
"""The merged model may have to run on the CPU, so only about this many are read."""


def drift_notices(merged: Any, folder: RunFolder, spec: Spec, progress: Progress) -> list[str]:
    """This may move `merged` to a card, so it comes after the writing."""
    if spec.method != "qlora":
        return []
    opening = f"The adapter was trained on a {spec.quant.bits}-bit base and is merged into the unquantised one."
    try:
        held_out = load_data(spec, progress)[1].held_out
        if not len(held_out):
            return [f"{opening} The run holds nothing out, so the effect was not measured."]
        count = max(1, int(_TOKENS / held_out.index["length"].mean()))
        examples = split.sample(held_out, min(count, len(held_out)), spec.seed)
        before = _loss_as_trained(folder, spec, examples, progress)
        after = _loss_as_merged(merged, spec, examples, progress)
    except FinetuneError as error:
        return [f"{opening} The effect was not measured: {error.cause}"]
    except torch.OutOfMemoryError:
        return [f"{opening} The effect was not measured, because too little of the card's memory is free."]
    losses = f"{format_number(before)} before merging and {format_number(after)} after"
    return [f"{opening} Held-out loss on {plural(len(examples), 'example')} is {losses}."]


def _loss_as_trained(folder: RunFolder, spec: Spec, examples: Examples, progress: Progress) -> float:
    import peft

    device, files = select_device(), fetch_weights(spec, progress)
    dtype = torch.float32 if device.type == "cpu" else DTYPES[spec.precision]
    base = load_weights(spec, str(files.path), load_config(spec, files), dtype, device, progress)
    progress("Measuring the loss before merging", None)
    model = peft.PeftModel.from_pretrained(base, str(folder.model_dir), torch_device=str(device))
    return _loss(model, dtype, device, spec, examples)


def _loss_as_merged(model: Any, spec: Spec, examples: Examples, progress: Progress) -> float:
    progress("Measuring the loss after merging", None)
    try:
        device = select_device()
        return _loss(model.to(device), model.dtype, device, spec, examples)
    except torch.OutOfMemoryError:  # Not fitting the card is the usual reason for QLoRA.
        return _loss(model.to("cpu"), model.dtype, torch.device("cpu"), spec, examples)


def _loss(model: Any, dtype: torch.dtype, device: torch.device, spec: Spec, examples: Examples) -> float:
    stepper = Stepper(spec, Strategy(device), SummedLoss(model, dtype), LossScaler.for_precision(spec.precision))
    return stepper.evaluate(examples)

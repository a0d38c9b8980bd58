"""Exports a run's model as a folder that transformers loads without the base model and without peft."""

import shutil
from pathlib import Path

import torch

from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.data.render import Renderer
from finetune_engine.export import destination, weights
from finetune_engine.export.drift import drift_notices
from finetune_engine.export.result import ExportResult, files_in
from finetune_engine.model.card import write_card
from finetune_engine.model.facts import auto_class, load_config
from finetune_engine.model.files import ModelFiles
from finetune_engine.model.load import load_model
from finetune_engine.model.ops.trainable_tokens import stored_weight
from finetune_engine.model.placement import MEMORY_MAPPED
from finetune_engine.model.save import save_weights
from finetune_engine.util.disk import atomic_dir
from finetune_engine.util.progress import Progress


def export_merged(folder: RunFolder, out: str, progress: Progress) -> ExportResult:
    """Write the standalone model into `out`, which must be a new or an empty folder."""
    target = destination.resolve(folder, out)
    destination.require_unused_folder(target)
    notices = write_merged(folder, target, progress)
    loader = auto_class(load_config(folder.read_spec(), ModelFiles(target, None))).__name__
    next_step = f"Load it with `transformers.{loader}.from_pretrained({str(target)!r})`."
    return ExportResult.of(str(target), files_in(target), notices, next_step)


def write_merged(folder: RunFolder, target: Path, progress: Progress) -> list[str]:
    """Write the result as a standalone model, and return notices for the user."""
    spec = folder.read_spec()
    notices = []
    tokenizer = Renderer.load(folder.model_dir, spec).tokenizer
    model = load_model(spec, MEMORY_MAPPED, progress, folder.model_dir)
    stored_dtype = stored_weight(model.head).dtype
    dtype = weights.base_dtype(spec) if spec.method == "full" else stored_dtype
    if dtype is None:
        dtype = stored_dtype
        notices.append(f"The base model's dtype could not be read, so the weights stay {_dtype_name(dtype)}.")
    destination.require_room(target, model.model.num_parameters() * dtype.itemsize)

    if spec.method != "full":
        model = weights.merge_adapter(model, progress)
    elif dtype != stored_dtype:
        trained_in = _dtype_name(stored_dtype)
        notices.append(f"The weights were trained in {trained_in}, and are written in the base's {_dtype_name(dtype)}.")
        weights.cast_parameters(model, dtype)
    if spec.system_prompt:
        notices.append("The model was trained with a system prompt. Send it with each conversation; README.md has it.")

    with atomic_dir(target) as staged:
        progress("Writing the model", None)
        save_weights(model, staged)
        shutil.copyfile(folder.model_dir / "generation_config.json", staged / "generation_config.json")
        tokenizer.save_pretrained(staged)
        write_card(folder, staged, "merged")
        # The final rename would replace anything that has appeared there since the first check.
        destination.require_unused_folder(target)
    return notices + drift_notices(model, folder, spec, progress)


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

"""Checkpoints: safetensors keyed by parameter name, and JSON. Loading one runs no code from it."""

import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from finetune_engine.errors import FinetuneError, summarise
from finetune_engine.folder import RunFolder, written_whole
from finetune_engine.train.optimizer import Updater
from finetune_engine.train.scaler import LossScaler

Parameters = dict[str, torch.nn.Parameter]

_KEPT = 2


class Position(BaseModel):
    """With the spec, `step` fixes the schedule, the place in the data and every random draw."""

    step: int
    scaler: LossScaler
    learnt_from: dict[str, Any]
    """The data's fingerprint and the settings that must not change under a run."""


class _State(Position):
    optimizer_numbers: dict[str, dict[str, int | float]]


def save_checkpoint(folder: RunFolder, position: Position, parameters: Parameters, updater: Updater) -> Path:
    tensors: dict[str, torch.Tensor] = {}
    numbers: dict[str, dict[str, int | float]] = defaultdict(dict)
    addresses: set[int] = set()
    for name, parameter in parameters.items():
        for key, value in updater.optimizer.state.get(parameter, {}).items():
            if isinstance(value, torch.Tensor):
                # safetensors refuses a tensor that stands under two names, such as a shared step count.
                tensors[f"{name}/{key}"] = value.clone() if value.data_ptr() in addresses else value
                addresses.add(value.data_ptr())
            else:
                numbers[name][key] = value
    target = folder.checkpoints_dir / f"step-{position.step:08}"
    with written_whole(target) as staged:
        save_file(
            {name: value.detach().contiguous() for name, value in parameters.items()}, staged / "weights.safetensors"
        )
        save_file(tensors, staged / "optimizer.safetensors")
        (staged / "state.json").write_text(_State(**dict(position), optimizer_numbers=numbers).model_dump_json())
    for old in _checkpoints(folder)[:-_KEPT]:
        shutil.rmtree(old)
    return target


def load_checkpoint(
    folder: RunFolder, learnt_from: dict[str, Any], parameters: Parameters, updater: Updater
) -> Position | None:
    """Restore the last checkpoint, if there is one."""
    if not (saved := _checkpoints(folder)):
        return None
    try:
        state = _State.model_validate_json((saved[-1] / "state.json").read_bytes())
        if changed := [key for key, value in state.learnt_from.items() if learnt_from.get(key) != value]:
            raise FinetuneError(
                "The run has changed since its checkpoint",
                f"These differ from what it was trained with: {', '.join(changed)}.",
                "Put them back as they were, or start a new run.",
            )
        _restore(saved[-1], state, parameters, updater)
    except (OSError, ValueError, SafetensorError) as error:
        next_step = "Delete that folder, and resume to go on from the checkpoint before it."
        raise FinetuneError(f"{saved[-1]} is damaged", summarise(error), next_step) from None
    return state


def _restore(path: Path, state: _State, parameters: Parameters, updater: Updater) -> None:
    with safe_open(path / "weights.safetensors", "pt") as weights, torch.no_grad():
        for name, parameter in parameters.items():
            parameter.copy_(weights.get_tensor(name))
    with safe_open(path / "optimizer.safetensors", "pt") as moments:
        keys = defaultdict(list)
        for key in moments.keys():  # noqa: SIM118 - not a dict
            keys[key.rpartition("/")[0]].append(key)
        for name, own in keys.items():
            restored = updater.blank_state(parameters[name])
            restored |= state.optimizer_numbers.get(name, {})
            for key in own:
                restored[key.rpartition("/")[2]].copy_(moments.get_tensor(key))


def _checkpoints(folder: RunFolder) -> list[Path]:
    return sorted(folder.checkpoints_dir.glob("step-*"))

"""The tensors in a model's files, under the names that they have there. They are mapped, and read only when used."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from zipfile import is_zipfile

import torch
from safetensors.torch import load_file
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, dot_natural_key, rename_source_key

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class StoredTensors:
    files: dict[str, dict[str, torch.Tensor]]
    """Each file's tensors, by the name of the safetensors file that holds them, or that would in place of a pickle."""

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Open the files that transformers would load. A folder may hold the same weights in other files too."""
        if paths := _weight_files(folder, SINGLE_FILE):
            return cls({path.name: load_file(path) for path in paths})
        return cls(
            {
                f"{path.stem.removeprefix('pytorch_')}.safetensors": torch.load(
                    path, "cpu", weights_only=True, mmap=is_zipfile(path)
                )
                for path in _weight_files(folder, "pytorch_model.bin")
            }
        )

    @property
    def by_name(self) -> dict[str, torch.Tensor]:
        return {name: tensor for tensors in self.files.values() for name, tensor in tensors.items()}


def _weight_files(folder: Path, single_file: str) -> list[Path]:
    if (folder / single_file).is_file():
        return [folder / single_file]
    index = folder / f"{single_file}.index.json"
    names = set(json.loads(index.read_bytes())["weight_map"].values()) if index.is_file() else ()
    return [folder / name for name in sorted(names)]


def names_in_model(stored_names: Iterable[str], model: PreTrainedModel) -> dict[str, str]:
    """Return the name that transformers gives each stored tensor as it loads the model, which may be a meta model.

    Tied weights all get the first of their names. Tensors that loading would join or split, such as each expert's, are
    renamed only as far as they are before that.
    """
    renamings = [one for one in get_model_conversion_mapping(model) if isinstance(one, WeightRenaming)]
    state = model.state_dict(keep_vars=True)
    first_names = {id(tensor): name for name, tensor in reversed(state.items())}
    names = {}
    for stored in sorted(stored_names, key=dot_natural_key):
        name, _ = rename_source_key(stored, renamings, [], model.base_model_prefix, state)
        if name not in state and stored in state:
            name = stored
        names[stored] = first_names[id(state[name])] if name in state else name
    return names

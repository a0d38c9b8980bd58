"""The updates of an adapter on experts, computed for one expert at a time."""

import re
from collections.abc import Mapping, Set
from functools import lru_cache
from typing import NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from finetune_engine.model.experts import expert_modules, projection_names
from finetune_engine.model.stored_tensors import names_in_model


class _Factors(NamedTuple):
    """The update of a stack of experts is `left @ right`, in the layout in which the model holds the stack."""

    left: torch.Tensor
    """Shape [experts, rows, rank]."""
    right: torch.Tensor
    """Shape [experts, rank, columns]."""


class ExpertUpdates:
    """A base stores its experts either stacked, as the model holds them, or with a tensor for each expert."""

    def __init__(
        self, saved: Mapping[str, torch.Tensor], scaling: float, model: PreTrainedModel, base_names: Set[str]
    ) -> None:
        self._model = model
        self._factors: dict[str, _Factors] = {}
        self.adapter_paths: set[str] = set()
        """The paths under which peft has saved these adapters."""
        for path, experts in expert_modules(model).items():
            names = [name for name, _ in experts.named_parameters(recurse=False) if name in projection_names(experts)]
            # peft wraps the module once for each parameter, so the first one's adapter is the innermost.
            for name, adapter in zip(names, (f"{path}.base_layer", path), strict=True):
                if f"{adapter}.lora_A.weight" in saved:
                    count = len(experts.down_proj)
                    lora_a = saved[f"{adapter}.lora_A.weight"].float().unflatten(0, (count, -1)) * scaling
                    lora_b = saved[f"{adapter}.lora_B.weight"].float().unflatten(1, (-1, count)).permute(2, 0, 1)
                    factors = _Factors(lora_a.mT, lora_b.mT) if experts.is_transposed else _Factors(lora_b, lora_a)
                    self._factors[f"{path}.{name}"] = factors
                    self.adapter_paths.add(adapter)
        self._places: dict[str, tuple[str, int, str]] = {}
        """For each single expert's tensor: its stack, its number, and the name that the first expert's would have."""
        for stack in self._factors.keys() - base_names:
            for first in self._as_stored(stack, model.get_parameter(stack)[:1]):
                for expert in range(len(self._factors[stack].left)):
                    self._places[re.sub(r"(.*)\.0\.", rf"\1.{expert}.", first)] = stack, expert, first
        self._latest_expert = lru_cache(maxsize=2)(self._one_expert)
        self.names = {*(self._factors.keys() & base_names), *self._places}

    def update(self, name: str, rows: slice) -> torch.Tensor:
        """Return these rows of a stored tensor's update. A stack's rows are its experts."""
        if name not in self._places:
            left, right = self._factors[name]
            return left[rows] @ right[rows]
        stack, expert, first = self._places[name]
        return self._latest_expert(stack, expert)[first][rows]

    def _one_expert(self, stack: str, expert: int) -> dict[str, torch.Tensor]:
        left, right = self._factors[stack]
        return self._as_stored(stack, (left[expert] @ right[expert])[None])

    def _as_stored(self, stack: str, one_expert: torch.Tensor) -> dict[str, torch.Tensor]:
        """Rearrange a stack of a single expert as transformers would save it."""
        stored = revert_weight_conversion(self._model, {stack: one_expert})
        return {name: stored[stored_name] for stored_name, name in names_in_model(stored, self._model).items()}

"""From a step's gradients to new weights, and all that a checkpoint must hold of that."""

import math
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from finetune_engine.contract.spec import Spec
from finetune_engine.hardware.device import capabilities
from finetune_engine.model.load import DTYPES
from finetune_engine.model.shards import open_shards, write_shard
from finetune_engine.util.locations import cache_dir
from finetune_kernels.backends import choose_backend
from finetune_kernels.optimizer import FusedAdamW

Parameters = dict[str, torch.nn.Parameter]
Groups = list[dict[str, Any]]


class Updater:
    """Unscales and clips the gradients, then steps. Gradients that are not finite change nothing."""

    def __init__(self, optimizer: Any, parameters: Parameters, max_norm: float) -> None:
        self.optimizer, self.parameters, self._max_norm = optimizer, parameters, max_norm

    def step(self, learning_rate: float, loss_scale: float) -> float:
        """Returns the gradient norm, unscaled and before clipping."""
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        norm = self._step(loss_scale)
        self.optimizer.zero_grad()
        return norm

    def claim_state(self) -> None:
        """Allocate now what the first step would."""
        for parameter in self.parameters.values():
            if not self.optimizer.state.get(parameter):
                try:
                    self._blank_state(parameter)
                except (RuntimeError, MemoryError):  # Half of it would be taken for all on the next try.
                    del self.optimizer.state[parameter]
                    raise

    def discard_gradients(self) -> None:
        self.optimizer.zero_grad()

    def saved_bytes(self) -> int:
        """Of a checkpoint, over all ranks."""
        state = (value for entries in self.optimizer.state.values() for value in entries.values())
        tensors = [t for t in (*self.parameters.values(), *state) if isinstance(t, torch.Tensor)]
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors)

    def save(self, folder: Path, shard: int | None) -> None:
        if shard is not None:
            state = {
                f"{name}/{key}": torch.as_tensor(value)
                for name, parameter in self.parameters.items()
                for key, value in self.optimizer.state.get(parameter, {}).items()
            }
            write_shard(folder, "weights", shard, self.parameters)
            write_shard(folder, "optimizer", shard, state)

    def load(self, folder: Path) -> None:
        with open_shards(folder, "weights") as weights, open_shards(folder, "optimizer") as saved:
            stepped = {name.rpartition("/")[0] for name in saved.names}
            for name, parameter in self.parameters.items():
                weights.read_into(name, parameter)
                state = self._blank_state(parameter) if name in stepped else {}
                for key, value in state.items():
                    if isinstance(value, torch.Tensor):
                        saved.read_into(f"{name}/{key}", value)
                    else:
                        state[key] = saved.scalar(f"{name}/{key}").item()

    def _blank_state(self, parameter: torch.nn.Parameter) -> dict[str, Any]:
        """A parameter's state, laid out as the optimizer would."""
        state: dict[str, Any] = self.optimizer.state[parameter]
        state["step"] = torch.zeros((), device=parameter.device if self.optimizer.defaults["fused"] else "cpu")
        state |= {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        return state

    def _step(self, loss_scale: float) -> float:
        gradients = [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]
        total = torch.nn.utils.get_total_norm(gradients)
        norm = (total.full_tensor() if isinstance(total, DTensor) else total).item() / loss_scale
        if math.isfinite(norm):
            torch._foreach_mul_(gradients, min(1.0, self._max_norm / (norm + 1e-6)) / loss_scale)
            self.optimizer.step()
        return norm


class _FusedUpdater(Updater):
    optimizer: FusedAdamW

    def _blank_state(self, parameter: torch.nn.Parameter) -> dict[str, Any]:
        return self.optimizer.state_of(parameter)

    def _step(self, loss_scale: float) -> float:
        self.optimizer.step(loss_scale=loss_scale)
        return self.optimizer.grad_norm.item()


class _EightBitUpdater(Updater):
    def _blank_state(self, parameter: torch.nn.Parameter) -> dict[str, Any]:
        group = next(group for group in self.optimizer.param_groups if any(p is parameter for p in group["params"]))
        self.optimizer.init_state(group, parameter, 0, 0)  # Only this makes a paged buffer.
        state: dict[str, Any] = self.optimizer.state[parameter]
        return state


def parameter_groups(spec: Spec, parameters: Parameters, embeddings: Collection[int]) -> Groups:
    """`embeddings` holds the `id` of each parameter that is an embedding table. Norms and biases are not decayed."""
    kinds: dict[tuple[bool, bool], list[torch.nn.Parameter]] = {}
    for parameter in parameters.values():
        kinds.setdefault((parameter.ndim > 1, id(parameter) in embeddings), []).append(parameter)
    return [
        {"params": members, "weight_decay": spec.weight_decay * is_matrix, "is_embedding": is_embedding}
        for (is_matrix, is_embedding), members in kinds.items()
    ]


def make_updater(
    spec: Spec, parameters: Parameters, embeddings: Collection[int], notice: Callable[[str], None]
) -> Updater:
    groups, max_norm = parameter_groups(spec, parameters, embeddings), spec.max_grad_norm or math.inf
    device = next(iter(parameters.values())).device
    if spec.optimizer == "torch":
        return Updater(
            torch.optim.AdamW(groups, fused=capabilities(device).has_fused_torch_adamw), parameters, max_norm
        )
    if spec.optimizer != "fused":
        return _EightBitUpdater(_eight_bit_adamw(groups, spec.optimizer == "paged_8bit"), parameters, max_norm)
    backend, fallback = choose_backend(device, cache_dir() / "kernels")
    if fallback:
        notice(fallback)
    moments = DTYPES[spec.optimizer_state]
    fused = FusedAdamW(groups, max_grad_norm=max_norm, moment_dtype=moments, seed=spec.seed, backend=backend)
    return _FusedUpdater(fused, parameters, max_norm)


def _eight_bit_adamw(groups: Groups, is_paged: bool) -> Any:
    import bitsandbytes

    class AdamW(bitsandbytes.optim.AdamW8bit):  # type: ignore[misc]
        def get_config(self, group_number: int, number: int, group: dict[str, Any]) -> Any:
            # The moments of common and rare tokens differ too much to share an 8-bit scale.
            config = super().get_config(group_number, number, group)
            return config | {"optim_bits": 32} if group["is_embedding"] else config

    return AdamW(groups, is_paged=is_paged)

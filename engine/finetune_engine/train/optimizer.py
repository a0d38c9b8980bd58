"""From a step's gradients to new weights."""

import math
from collections.abc import Callable, Collection
from typing import Any

import torch

from finetune_engine.locations import cache_dir
from finetune_engine.models.weights import DTYPES
from finetune_engine.spec import Spec
from finetune_kernels.backends import choose_backend
from finetune_kernels.optimizer import FusedAdamW

Groups = list[dict[str, Any]]


class Updater:
    """Unscales and clips the gradients, then steps. Gradients that are not finite change nothing."""

    def __init__(self, optimizer: torch.optim.Optimizer, max_norm: float) -> None:
        self.optimizer, self._max_norm = optimizer, max_norm

    def step(self, learning_rate: float, loss_scale: float) -> float:
        """Returns the gradient norm, unscaled and before clipping."""
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        norm = self._step(loss_scale)
        self.optimizer.zero_grad()
        return norm

    def blank_state(self, parameter: torch.nn.Parameter) -> dict[str, Any]:
        """A parameter's state, laid out as the optimizer would, for a checkpoint to be copied into."""
        moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        self.optimizer.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}
        return self.optimizer.state[parameter]  # type: ignore[no-any-return]

    def _step(self, loss_scale: float) -> float:
        gradients = [p.grad for group in self.optimizer.param_groups for p in group["params"] if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients).item() / loss_scale
        if math.isfinite(norm):
            torch._foreach_mul_(gradients, min(1.0, self._max_norm / (norm + 1e-6)) / loss_scale)
            self.optimizer.step()
        return norm


class _FusedUpdater(Updater):
    optimizer: FusedAdamW

    def blank_state(self, parameter: torch.nn.Parameter) -> dict[str, Any]:
        return self.optimizer.state_of(parameter)

    def _step(self, loss_scale: float) -> float:
        self.optimizer.step(loss_scale=loss_scale)
        return self.optimizer.grad_norm.item()


class _EightBitUpdater(Updater):
    optimizer: Any

    def blank_state(self, parameter: torch.nn.Parameter) -> dict[str, Any]:
        group = next(group for group in self.optimizer.param_groups if any(p is parameter for p in group["params"]))
        self.optimizer.init_state(group, parameter, 0, 0)  # Only this makes a paged buffer.
        return self.optimizer.state[parameter]  # type: ignore[no-any-return]


def make_updater(
    spec: Spec, parameters: list[torch.nn.Parameter], embeddings: Collection[int], notice: Callable[[str], None]
) -> Updater:
    """`embeddings` holds the `id` of each parameter that is an embedding table."""
    kinds: dict[tuple[bool, bool], list[torch.nn.Parameter]] = {}
    for parameter in parameters:
        kinds.setdefault((parameter.ndim > 1, id(parameter) in embeddings), []).append(parameter)
    groups: Groups = [
        # Norms and biases are not decayed.
        {"params": members, "weight_decay": spec.weight_decay * is_matrix, "is_embedding": is_embedding}
        for (is_matrix, is_embedding), members in kinds.items()
    ]
    max_norm = spec.max_grad_norm or math.inf
    if spec.optimizer == "torch":
        return Updater(torch.optim.AdamW(groups, fused=parameters[0].device.type in ("cpu", "cuda")), max_norm)
    if spec.optimizer != "fused":
        return _EightBitUpdater(_eight_bit_adamw(groups, is_paged=spec.optimizer == "paged_8bit"), max_norm)
    backend, fallback = choose_backend(parameters[0].device, cache_dir() / "kernels")
    if fallback:
        notice(fallback)
    moments = DTYPES[spec.optimizer_state]
    fused = FusedAdamW(groups, max_grad_norm=max_norm, moment_dtype=moments, seed=spec.seed, backend=backend)
    return _FusedUpdater(fused, max_norm)


def _eight_bit_adamw(groups: Groups, is_paged: bool) -> Any:
    import bitsandbytes

    class AdamW(bitsandbytes.optim.AdamW8bit):  # type: ignore[misc]
        def get_config(self, group_number: int, number: int, group: dict[str, Any]) -> Any:
            # The moments of common and rare tokens differ too much to share an 8-bit scale.
            config = super().get_config(group_number, number, group)
            return config | {"optim_bits": 32} if group["is_embedding"] else config

    return AdamW(groups, is_paged=is_paged)

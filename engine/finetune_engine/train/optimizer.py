"""The optimizers, behind one interface that unscales, clips, steps, saves and loads."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch.distributed.tensor import DTensor

from finetune_engine.contract.spec import Spec
from finetune_engine.hardware.device import capabilities
from finetune_engine.model.base import Model
from finetune_engine.model.layer_split import LayerSplit
from finetune_engine.model.loading.placement import DTYPES
from finetune_engine.model.tuning.probe import Guard
from finetune_engine.model.weights.shards import ShardFiles, open_shards, read_weights_into, shard_files
from finetune_engine.util.locations import cache_dir
from finetune_kernels.backends import choose_backend
from finetune_kernels.optimizer import FusedAdamW
from finetune_kernels.portable import PortableTensorGroup
from finetune_kernels.table import AdamWBackend

FUSED_ADAMW = "fused AdamW"

Parameters = dict[str, torch.nn.Parameter]
ParameterGroup = dict[str, Any]
"""torch's own form: the parameters, and options of any type."""
ParameterState = dict[str, torch.Tensor | float]
Readings = tuple[NDArray[np.float32], float]


class OptimizerWrapper:
    """Wraps torch's AdamW. Subclasses wrap the other optimizers."""

    kernel_names: tuple[str, ...] = ()
    """The fast paths of ours that a step runs."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        parameters: Parameters,
        max_grad_norm: float,
        split: LayerSplit | None = None,
    ) -> None:
        """With a `split`, the parameters are those of one stage of a pipeline."""
        self.optimizer = optimizer
        self.parameters = parameters
        self._max_grad_norm = max_grad_norm
        self._split = split

    def step(self, learning_rate: float, loss_scale: float, readings: torch.Tensor) -> Readings:
        """Update the weights, unless the gradients are not finite. Return the readings and the gradients' norm.

        The norm is unscaled, and from before clipping. `readings` [n] are whatever else the host needs of the step,
        such as its loss. They are read with the norm, so that a step waits for the device only once.
        """
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        readings_and_norm = self._clip_and_step(loss_scale, readings)
        self.optimizer.zero_grad()
        return readings_and_norm

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()

    def reset(self) -> None:
        """Forget every step so far, and start again from the weights as they now are."""
        self.optimizer.state.clear()

    def allocate_state(self) -> None:
        """Allocate now what the first step would."""
        for parameter in self.parameters.values():
            if not self.optimizer.state.get(parameter):
                try:
                    self._init_state(parameter)
                except (RuntimeError, MemoryError):  # The next try would take a half-made state for a whole one.
                    del self.optimizer.state[parameter]
                    raise

    def checkpoint_bytes(self) -> int:
        """Return the size of a checkpoint, over all ranks."""

        def with_state(parameter: torch.nn.Parameter) -> int:
            values = (parameter, *self.optimizer.state.get(parameter, {}).values())
            return sum(value.numel() * value.element_size() for value in values if isinstance(value, torch.Tensor))

        return self.total(with_state)

    def total(self, size_of: Callable[[torch.nn.Parameter], int]) -> int:
        """Sum a size over all of the model's trained parameters. Every rank must call this together."""
        if self._split is None:
            return sum(map(size_of, self.parameters.values()))
        return sum(self._split.link.all_gather(sum(map(size_of, self._split.counted(self.parameters)))))

    def weight_files(self, shard: int | None) -> ShardFiles:
        return shard_files("weights", shard, self.parameters, self._split.is_own if self._split else None)

    def checkpoint_files(self, shard: int | None) -> ShardFiles:
        """Return this rank's shard of the weights and the optimizer's state. The tensors are the live ones."""
        state = {
            f"{name}/{key}": torch.as_tensor(value)
            for name, parameter in self.parameters.items()
            for key, value in self.optimizer.state.get(parameter, {}).items()
        }
        is_own = self._split.is_own if self._split else None
        return self.weight_files(shard) | shard_files("optimizer", shard, state, is_own)

    def own_checkpoint_writer(self) -> Callable[[Path], None] | None:
        """Return a function that adds files to a checkpoint's folder, if the optimizer has a format of its own."""
        return None

    def load(self, folder: Path) -> None:
        read_weights_into(self.parameters, folder)
        with open_shards(folder, "optimizer") as saved:
            names_with_state = {name.rpartition("/")[0] for name in saved.names}
            for name, parameter in self.parameters.items():
                state = self._init_state(parameter) if name in names_with_state else {}
                for key, value in state.items():
                    if isinstance(value, torch.Tensor):
                        saved.read_into(f"{name}/{key}", value)
                    else:
                        state[key] = saved.scalar(f"{name}/{key}").item()

    def _init_state(self, parameter: torch.nn.Parameter) -> ParameterState:
        """Create and return a parameter's state, as the optimizer would at its first step."""
        state: ParameterState = self.optimizer.state[parameter]
        state["step"] = torch.zeros((), device=parameter.device if self.optimizer.defaults["fused"] else "cpu")
        state["exp_avg"] = torch.zeros_like(parameter)
        state["exp_avg_sq"] = torch.zeros_like(parameter)
        return state

    def _clip_and_step(self, loss_scale: float, readings: torch.Tensor) -> Readings:
        gradients = [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]
        scaled_norm = self._norm_over_stages(self._split) if self._split else torch.nn.utils.get_total_norm(gradients)
        scaled_norm = scaled_norm.full_tensor() if isinstance(scaled_norm, DTensor) else scaled_norm
        values, grad_norm = _read_together(readings, scaled_norm.float() / loss_scale)
        if math.isfinite(grad_norm):
            clip_factor = min(1.0, self._max_grad_norm / (grad_norm + 1e-6))
            torch._foreach_mul_(gradients, clip_factor / loss_scale)
            self.optimizer.step()
        return values, grad_norm

    def _norm_over_stages(self, split: LayerSplit) -> torch.Tensor:
        """Return the norm of the whole model's gradients."""
        gradients = [one.grad for one in split.counted(self.parameters) if one.grad is not None]
        norms = torch._foreach_norm(gradients, dtype=torch.float32)
        squares = torch.stack(norms).square().sum()
        torch.distributed.all_reduce(squares)
        return squares.sqrt()


class _FusedAdamWWrapper(OptimizerWrapper):
    """Wraps our AdamW kernel, which unscales and clips as it steps."""

    optimizer: FusedAdamW

    def _init_state(self, parameter: torch.nn.Parameter) -> ParameterState:
        return cast(ParameterState, self.optimizer.state_of(parameter))

    def _clip_and_step(self, loss_scale: float, readings: torch.Tensor) -> Readings:
        scaled_norm = self._norm_over_stages(self._split) if self._split else None
        self.optimizer.step(loss_scale=loss_scale, scaled_norm=scaled_norm)
        return _read_together(readings, self.optimizer.grad_norm)


class _EightBitAdamWWrapper(OptimizerWrapper):
    """Wraps bitsandbytes' AdamW."""

    def _init_state(self, parameter: torch.nn.Parameter) -> ParameterState:
        group = next(group for group in self.optimizer.param_groups if any(p is parameter for p in group["params"]))
        self.optimizer.init_state(group, parameter, 0, 0)  # type: ignore[attr-defined]
        state: ParameterState = self.optimizer.state[parameter]
        return state


def _read_together(readings: torch.Tensor, grad_norm: torch.Tensor) -> Readings:
    """Copy both to the host in one transfer. Under FSDP's offloading, the norm is there already."""
    values = torch.cat([readings.to(grad_norm.device), grad_norm.reshape(1).float()]).cpu().numpy()
    return values[:-1], float(values[-1])


def create_optimizer(model: Model, spec: Spec, notice: Callable[[str], None], guard: Guard) -> OptimizerWrapper:
    parameters = model.trainable_parameters()
    groups = parameter_groups(model, spec, separates_embeddings=True)
    max_grad_norm = spec.max_grad_norm or math.inf
    device = next(iter(parameters.values())).device  # With FSDP's offloading, this is the CPU.
    if spec.optimizer == "torch":
        return OptimizerWrapper(torch_adamw(groups, device), parameters, max_grad_norm, model.split)
    if spec.optimizer in ("8bit", "paged_8bit"):
        optimizer = _eight_bit_adamw(groups, is_paged=spec.optimizer == "paged_8bit")
        return _EightBitAdamWWrapper(optimizer, parameters, max_grad_norm, model.split)
    backend: AdamWBackend = PortableTensorGroup
    if guard.allows(FUSED_ADAMW):
        with guard.trying([FUSED_ADAMW]):
            backend, fallback_notice = choose_backend(device, cache_dir() / "kernels")
        if fallback_notice:
            notice(fallback_notice)
    moment_dtype = DTYPES[spec.optimizer_state]
    fused = FusedAdamW(groups, max_grad_norm=max_grad_norm, moment_dtype=moment_dtype, seed=spec.seed, backend=backend)
    wrapper = _FusedAdamWWrapper(fused, parameters, max_grad_norm, model.split)
    wrapper.kernel_names = () if backend is PortableTensorGroup else (FUSED_ADAMW,)
    return wrapper


def parameter_groups(model: Model, spec: Spec, separates_embeddings: bool) -> list[ParameterGroup]:
    """Group the trained parameters so that norms and biases are not decayed.

    The groups' order is part of the checkpoint format, for DeepSpeed and for the fused optimizer's random rounding.
    """
    embeddings = [module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    members: dict[tuple[bool, bool], list[torch.nn.Parameter]] = {}
    for parameter in model.trainable_parameters().values():
        is_embedding = separates_embeddings and any(parameter is weight for weight in embeddings)
        members.setdefault((parameter.ndim > 1, is_embedding), []).append(parameter)
    return [
        {"params": parameters, "weight_decay": spec.weight_decay if is_matrix else 0.0, "is_embedding": is_embedding}
        for (is_matrix, is_embedding), parameters in members.items()
    ]


def torch_adamw(groups: list[ParameterGroup], device: torch.device) -> torch.optim.AdamW:
    return torch.optim.AdamW(groups, fused=capabilities(device).has_fused_torch_adamw)


def _eight_bit_adamw(groups: list[ParameterGroup], is_paged: bool) -> torch.optim.Optimizer:
    import bitsandbytes

    class AdamW(bitsandbytes.optim.AdamW8bit):  # type: ignore[misc]
        def get_config(self, group_index: int, parameter_index: int, group: ParameterGroup) -> dict[str, object]:
            # The moments of common and rare tokens differ too much to share an 8-bit scale.
            config: dict[str, object] = super().get_config(group_index, parameter_index, group)
            return config | {"optim_bits": 32} if group["is_embedding"] else config

    return AdamW(groups, is_paged=is_paged)

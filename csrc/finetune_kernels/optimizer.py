"""The kernel as a torch optimizer."""

import math
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import platformdirs
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.optim.optimizer import ParamsT

from finetune_kernels.backends import choose_backend
from finetune_kernels.table import LAYOUTS, Backend, Layout, Settings, Slot

_MOMENTS = ("exp_avg", "exp_avg_sq")

_Kind = tuple[torch.device, Layout, DeviceMesh | None]


class FusedAdamW(torch.optim.Optimizer):
    """AdamW that also unscales and clips, and that rounds bf16 weights and moments stochastically.

    A step never waits for the device. Where the gradients' norm is not finite it changes nothing, not even the step
    count; `grad_norm` tells. The state has the keys of torch's AdamW. FSDP2 shards get the noise that their part of
    the whole tensor would get.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        max_grad_norm: float = math.inf,
        moment_dtype: torch.dtype = torch.float32,
        seed: int = 0,
        backend: Backend | None = None,
    ) -> None:
        if min(lr, weight_decay) < 0 or min(eps, max_grad_norm) <= 0 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(
                "lr and weight_decay must be 0 or more, eps and max_grad_norm over 0, and betas in [0, 1)."
            )
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "seed": seed})
        self.max_grad_norm, self.moment_dtype, self._backend = max_grad_norm, moment_dtype, backend
        self.grad_norm = torch.zeros(())
        """Of the last step, unscaled and before clipping."""

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None, *, loss_scale: float = 1) -> float | None:  # type: ignore[override]
        """The gradients are taken to be `loss_scale` times too large, and are left as they are."""
        with torch.enable_grad():
            loss = closure() if closure else None
        kinds, counts = self._collect()
        if not kinds:
            return loss
        batches, sums = [], []
        for (device, layout, mesh), slots in kinds.items():
            if slots:
                batches.append((device, batch := self._backend_for(device)(layout, slots)))
            squares = batch.sum_squares() if slots else torch.zeros((), dtype=torch.float32, device=device)
            if mesh:  # A rank joins in even if its shards are all empty.
                squares = squares.to(mesh.device_type)
                torch.distributed.all_reduce(squares, group=mesh.get_group())
            sums.append(squares)
        self.grad_norm = torch.stack([part.to(sums[0].device) for part in sums]).sum().sqrt() / loss_scale
        is_finite = self.grad_norm.isfinite()
        clipping = (self.max_grad_norm / (self.grad_norm + 1e-6)).clamp(max=1)
        factor = torch.where(is_finite, clipping / loss_scale, math.nan)
        for device, batch in batches:
            batch.update(factor.to(device))
        for device, steps in counts.items():
            # Without `alpha`, torch takes the tensor for a number, and waits for the device to read it.
            torch._foreach_add_(steps, is_finite.to(device, torch.float32), alpha=1)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # torch would cast the moments to the weights' dtype, and so fp32 ones to bf16.
        super().load_state_dict(state_dict | {"state": {}})
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for parameter, key in zip(group["params"], saved_group["params"], strict=True):
                if saved := state_dict["state"].get(key):
                    for name, tensor in self.state_of(parameter).items():
                        tensor.copy_(saved[name])

    def state_of(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        """A parameter's state, created if it has none yet."""
        state: dict[str, torch.Tensor] = self.state[parameter]
        if not state:
            # All at once, so that running out of memory leaves no half of it.
            step = torch.zeros((), dtype=torch.float32, device=_local(parameter).device)
            state |= {"step": step} | {name: torch.zeros_like(parameter, dtype=self.moment_dtype) for name in _MOMENTS}
        return state

    def _collect(self) -> tuple[dict[_Kind, list[Slot]], dict[torch.device, list[torch.Tensor]]]:
        """The parameters that have gradients, by what can share a launch; and their step counts, by device."""
        kinds: dict[_Kind, list[Slot]] = {}
        counts = defaultdict(list)
        for group_number, group in enumerate(self.param_groups):
            settings = Settings.of(float(group["lr"]), group["betas"], group["eps"], group["weight_decay"])
            group_salt = zlib.crc32(f"{group['seed']} {group_number}".encode())
            for number, parameter in enumerate(group["params"]):
                if (gradient := parameter.grad) is None:
                    continue
                state, weight, gradient = self.state_of(parameter), _local(parameter), _local(gradient).contiguous()
                mean, square = _local(state["exp_avg"]), _local(state["exp_avg_sq"])
                layout, device = Layout(weight.dtype, gradient.dtype, mean.dtype), weight.device
                if layout not in LAYOUTS or not weight.is_contiguous():
                    raise ValueError(f"FusedAdamW takes contiguous fp32 or bf16 weights, and not {layout}.")
                mesh, offset = _place(parameter) if isinstance(parameter, DTensor) else (None, 0)
                slots = kinds.setdefault((device, layout, mesh), [])
                counts[device].append(state["step"])
                if weight.numel():
                    salt = (group_salt + number) % 2**32
                    slots.append(Slot(weight, gradient, mean, square, state["step"], salt, offset % 2**32, settings))
        return kinds, counts

    def _backend_for(self, device: torch.device) -> Backend:
        if self._backend:
            return self._backend
        backend, notice = choose_backend(device, platformdirs.user_cache_path("finetune-tui") / "kernels")
        if notice:
            warnings.warn(notice, stacklevel=2)
        return backend


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _place(parameter: DTensor) -> tuple[DeviceMesh, int]:
    """The ranks that share a parameter, and where this rank's shard starts in the whole."""
    mesh = parameter.device_mesh
    if parameter.placements != (Shard(0),):
        raise ValueError(f"FusedAdamW takes parameters sharded by rows over one mesh, and not {parameter.placements}.")
    rows_each = -(-parameter.shape[0] // mesh.size())
    return mesh, mesh.get_local_rank() * rows_each * math.prod(parameter.shape[1:])

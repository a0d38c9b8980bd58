"""DeepSpeed ZeRO-2: whole weights on every rank, with gradients and optimizer state split."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import deepspeed
import torch

from finetune_engine.contract.spec import Spec
from finetune_engine.hardware.device import capabilities
from finetune_engine.model.shards import write_shard
from finetune_engine.train.distributed.process_group import Group
from finetune_engine.train.model import Trainee
from finetune_engine.train.optimizer import Parameters, Updater, parameter_groups

_TAG = "deepspeed"


class Zero2(Group):
    def __init__(self, device: torch.device, config_file: Path) -> None:
        super().__init__(device)
        self._config = json.loads(config_file.read_text())

    def prepare(self, spec: Spec, trainee: Trainee, notice: Callable[[str], None]) -> tuple[torch.nn.Module, Updater]:
        parameters = trainee.trainable()
        is_fused = capabilities(self.device).has_fused_torch_adamw
        optimizer = torch.optim.AdamW(parameter_groups(spec, parameters, set()), fused=is_fused)
        buffers = [
            (module, name, b) for module in trainee.loss.modules() for name, b in module.named_buffers(recurse=False)
        ]
        self._engine: Any = deepspeed.initialize(model=trainee.loss, optimizer=optimizer, config=self._config)[0]
        # DeepSpeed casts buffers with the weights, and rotary frequencies in 16 bits misplace every later token.
        for module, name, buffer in buffers:
            setattr(module, name, buffer)
        return self._engine, _DeepSpeedUpdater(self._engine, parameters)

    def backward(self, loss: torch.Tensor, scale: float, is_last: bool) -> None:
        if self._engine.fp16_enabled():
            self._engine.optimizer.override_loss_scale(scale)
        self._engine.set_gradient_accumulation_boundary(is_last)
        self._engine.backward(loss * self.world_size, scale_wrt_gas=False)  # DeepSpeed takes the mean over ranks.


class _DeepSpeedUpdater(Updater):
    def __init__(self, engine: Any, parameters: Parameters) -> None:
        super().__init__(engine.optimizer, parameters, engine.gradient_clipping())
        self._engine = engine

    def claim_state(self) -> None:
        """DeepSpeed allocates its own."""

    def discard_gradients(self) -> None:
        """Only a rehearsal's are ever discarded, and those are zero."""

    def saved_bytes(self) -> int:
        return sum((12 + 2 * p.element_size()) * p.numel() for p in self.parameters.values())

    def save(self, folder: Path, shard: int | None) -> None:
        if shard == 0:  # For chat, which reads no pickle.
            write_shard(folder, "weights", shard, self.parameters)
        self._engine.save_checkpoint(folder, _TAG, save_latest=False, exclude_frozen_parameters=True)

    def load(self, folder: Path) -> None:
        if self._engine.load_checkpoint(str(folder), _TAG, load_module_strict=False)[0] is None:
            raise FileNotFoundError(f"It holds no {_TAG} folder.")

    def _step(self, loss_scale: float) -> float:
        if not hasattr(self.optimizer, "check_grad_overflow"):
            # Intel's fork checks only fp16 gradients by itself, but skips a step whenever this has found an overflow.
            self.optimizer.check_overflow()
        self._engine.step()
        return math.nan if self._engine.optimizer.overflow else float(self._engine.get_global_grad_norm())

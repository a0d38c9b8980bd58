"""DeepSpeed ZeRO-2 keeps unsharded weights on every rank, and shards the gradients and the optimizer state."""

import contextlib
import json
import math
import os
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import deepspeed
import torch
from deepspeed.runtime.fp16.loss_scaler import LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.utils.tensor_fragment import fragment_address

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.spec import Spec
from finetune_engine.model.base import Model
from finetune_engine.model.batch import MicroBatch
from finetune_engine.model.causal_lm import CausalLM
from finetune_engine.model.tuning.probe import Guard
from finetune_engine.model.weights.shards import ShardFiles
from finetune_engine.train.distributed.base import Notice
from finetune_engine.train.distributed.process_group import ProcessGroupStrategy
from finetune_engine.train.optimizer import OptimizerWrapper, Parameters, Readings, parameter_groups, torch_adamw

_CHECKPOINT_TAG = "deepspeed"
_WEIGHTS_ONLY_VARIABLE = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"
_FP32_STATE_BYTES = 12
"""For each parameter, DeepSpeed saves an fp32 master weight and two fp32 moments."""


class Zero2(ProcessGroupStrategy):
    def __init__(self, device: torch.device, config_file: Path) -> None:
        super().__init__(device)
        self._config = json.loads(config_file.read_text())

    def create_optimizer(self, model: CausalLM, spec: Spec, notice: Notice, guard: Guard) -> OptimizerWrapper:
        """Hand the model to DeepSpeed, whose engine runs the forward pass, the backward pass and the step."""
        parameters = model.trainable_parameters()
        optimizer = torch_adamw(parameter_groups(model, spec, separates_embeddings=False), self.device)
        buffers = [
            (module, name, buffer) for module in model.modules() for name, buffer in module.named_buffers(recurse=False)
        ]
        self._engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=self._config)
        # DeepSpeed casts buffers with the weights, and rotary frequencies in 16 bits would misplace every later token.
        for module, name, buffer in buffers:
            setattr(module, name, buffer)
        return DeepSpeedOptimizerWrapper(self._engine, parameters)

    def token_logprobs(self, model: Model, batch: MicroBatch, token_weights: torch.Tensor | None) -> torch.Tensor:
        logprobs: torch.Tensor = self._engine(batch, token_weights)
        return logprobs

    def backward(self, loss: torch.Tensor, loss_scale: float, is_last: bool) -> None:
        if self._engine.fp16_enabled():
            self._engine.optimizer.override_loss_scale(loss_scale)
        self._engine.set_gradient_accumulation_boundary(is_last)
        self._engine.backward(loss * self.world_size, scale_wrt_gas=False)  # DeepSpeed takes the mean over the ranks.


class DeepSpeedOptimizerWrapper(OptimizerWrapper):
    def __init__(self, engine: "deepspeed.DeepSpeedEngine", parameters: Parameters) -> None:
        super().__init__(engine.optimizer, parameters, engine.gradient_clipping())
        self._engine = engine

    def allocate_state(self) -> None:
        """Do nothing, since DeepSpeed allocates its own state."""

    def reset(self) -> None:
        self._engine.optimizer.optimizer.state.clear()
        self._engine.optimizer.refresh_fp32_params()

    def zero_grad(self) -> None:
        """Do nothing, since only the dry run's gradients are ever discarded, and those are zero."""

    def checkpoint_bytes(self) -> int:
        # The weights are saved twice more: by DeepSpeed, and in our own format.
        return sum((_FP32_STATE_BYTES + 2 * p.element_size()) * p.numel() for p in self.parameters.values())

    def checkpoint_files(self, shard: int | None) -> ShardFiles:
        """Return a copy of the weights for chat, which never reads a pickle."""
        return self.weight_files(shard) if shard == 0 else {}

    def own_checkpoint_writer(self) -> Callable[[Path], None]:
        save = self._engine.save_checkpoint
        return partial(save, tag=_CHECKPOINT_TAG, save_latest=False, exclude_frozen_parameters=True)

    def load(self, folder: Path) -> None:
        with _unpickling_only_data(folder):
            loaded_path, _ = self._engine.load_checkpoint(str(folder), _CHECKPOINT_TAG, load_module_strict=False)
        if loaded_path is None:
            raise FileNotFoundError(f"The checkpoint holds no {_CHECKPOINT_TAG} folder.")

    def _clip_and_step(self, loss_scale: float, readings: torch.Tensor) -> Readings:
        zero_optimizer = self._engine.optimizer
        if not hasattr(zero_optimizer, "check_grad_overflow"):
            # Intel's fork checks only fp16 gradients by itself, but skips a step whenever this has found an overflow.
            zero_optimizer.check_overflow()
        self._engine.step()
        grad_norm = math.nan if zero_optimizer.overflow else float(self._engine.get_global_grad_norm())
        return readings.cpu().numpy(), grad_norm


@contextlib.contextmanager
def _unpickling_only_data(checkpoint: Path) -> Iterator[None]:
    """Overrule DeepSpeed's `weights_only=False`, with which a checkpoint could execute any code."""
    earlier = os.environ.get(_WEIGHTS_ONLY_VARIABLE, "0")
    os.environ[_WEIGHTS_ONLY_VARIABLE] = "1"
    try:
        with torch.serialization.safe_globals([LossScaler, ZeroStageEnum, fragment_address]):
            yield
    except pickle.UnpicklingError:
        cause = f"{checkpoint / _CHECKPOINT_TAG} holds more than tensors and DeepSpeed's state, which could be code."
        next_step = "Start a new run with this one as its --model, which needs only its weights."
        raise InputError("The checkpoint is not safe to load", cause, next_step) from None
    finally:
        os.environ[_WEIGHTS_ONLY_VARIABLE] = earlier

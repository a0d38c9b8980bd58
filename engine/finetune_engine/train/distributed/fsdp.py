"""FSDP2: weights, gradients and optimizer state are split by rows. The code is the same on CPUs and GPUs."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from finetune_engine.contract.spec import Spec
from finetune_engine.model.load import DTYPES, materialise
from finetune_engine.model.ops.trainable_tokens import stored_weight
from finetune_engine.train.distributed.process_group import Group
from finetune_engine.train.model import Trainee
from finetune_engine.train.optimizer import Updater


class Fsdp(Group):
    def __init__(self, device: torch.device, config: Mapping[str, Any]) -> None:
        """`config` is the `fsdp_config` of accelerate.yaml."""
        super().__init__(device)
        self._config = config
        self._sums: dict[torch.nn.Parameter, torch.Tensor] = {}
        if config["fsdp_cpu_ram_efficient_loading"]:
            self.load_device = None
        # transformers would take this to mean that rank 0 alone reads the weights, and leave the others' empty.
        os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)

    def prepare(self, spec: Spec, trainee: Trainee, notice: Callable[[str], None]) -> tuple[torch.nn.Module, Updater]:
        # Gathering fp32 weights for autocast to convert would leave its copies, whole, on every rank until backward.
        gathered_as = DTYPES[spec.precision] if spec.method == "full" else None
        stored_as = torch.bfloat16 if spec.has_bf16_weights else torch.float32
        offload = self._config["fsdp_offload_params"]
        shard = partial(
            fully_shard,
            mesh=init_device_mesh(self.device.type, (self.world_size,)),
            reshard_after_forward=self._config["fsdp_reshard_after_forward"],
            mp_policy=MixedPrecisionPolicy(gathered_as, stored_as, cast_forward_inputs=False),
            offload_policy=CPUOffloadPolicy(pin_memory=self.device.type == "cuda") if offload else OffloadPolicy(),
        )
        model = trainee.loss.model
        if not (layers := _layers(model)):
            notice(
                "The model has no repeated layers to split one by one, so each device holds all of it while it runs."
            )
        # The root takes what is left: the head and the last norm, and the embeddings if they are the head's.
        embedding = model.get_input_embeddings()
        is_tied = stored_weight(embedding) is stored_weight(model.get_output_embeddings())
        stays_in_root = is_tied or not type(embedding).__name__.endswith("Embedding")
        for module in (*layers, *([] if stays_in_root else [embedding]), trainee.loss):
            if self.load_device is None:
                materialise(module, model.get_output_embeddings(), spec, self.device)
            sharded = shard(module)
            if self.device.type == "cpu":
                # In torch 2.8, gloo's reduce-scatter sums when it is asked for the mean. This way FSDP itself divides.
                sharded.set_force_sum_reduction_for_comms(True)
        self._parameters = list(trainee.trainable().values())
        self._sums_in_fp32 = spec.has_bf16_weights and spec.gradient_sum == "fp32"
        return super().prepare(spec, trainee, notice)

    def backward(self, loss: torch.Tensor, scale: float, is_last: bool) -> None:
        """Every micro-batch is reduced at once, since a gradient that is held back stays whole. FSDP takes the mean."""
        super().backward(loss, scale * self.world_size, is_last)
        if self._sums_in_fp32:
            self._move_to_sums(is_last)

    def end_rehearsal(self) -> None:
        self._sums.clear()

    def _move_to_sums(self, is_last: bool) -> None:
        for parameter in self._parameters:
            if (gradient := parameter.grad) is not None:
                earlier = self._sums.get(parameter)
                self._sums[parameter] = gradient.float() if earlier is None else earlier.add_(gradient)
                parameter.grad = None
        while is_last and self._sums:
            parameter, total = self._sums.popitem()
            parameter.grad_dtype = None
            parameter.grad = total


def _layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The blocks that transformers says must not be split; failing that, the members of the largest list."""
    names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    blocks = [block for members in lists for block in members if type(block).__name__ in names]
    return blocks or list(max(lists, key=lambda members: sum(p.numel() for p in members.parameters()), default=[]))

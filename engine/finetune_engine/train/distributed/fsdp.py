"""FSDP2: weights, gradients and optimizer state are sharded by rows. The code is the same on CPUs and GPUs.

Only the functions after `Fsdp` read FSDP's private state, to recover from a pass that it did not finish. torch 2.13
adds `reset_iter_state`, which the earlier versions lack, and which leaves the unsharded gradients in place.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from typing import Any, Literal, cast

import torch
from pydantic import BaseModel
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)

from finetune_engine.contract.spec import Spec
from finetune_engine.hardware.device import capabilities
from finetune_engine.model.base import Model
from finetune_engine.model.batch import MicroBatch
from finetune_engine.model.causal_lm import CausalLM
from finetune_engine.model.loading.placement import DTYPES, Placement
from finetune_engine.model.loading.quantization import quantise
from finetune_engine.model.ops.kernel import replacing
from finetune_engine.model.ops.trainable_tokens import stored_weight
from finetune_engine.model.weights.host_memory import is_placeholder
from finetune_engine.train.distributed.base import Notice
from finetune_engine.train.distributed.process_group import ProcessGroupStrategy, leaving_together

_METHODS_WITH_A_COLLECTIVE = ("unshard", "post_backward")
"""These methods of a parameter group start FSDP's all-gather and its reduce-scatter."""


class FsdpConfig(BaseModel):
    """The `fsdp_config` of accelerate.yaml."""

    fsdp_version: Literal[2]
    fsdp_auto_wrap_policy: Literal["TRANSFORMER_BASED_WRAP", "NO_WRAP"]
    fsdp_reshard_after_forward: bool
    fsdp_offload_params: bool
    fsdp_cpu_ram_efficient_loading: bool


class Fsdp(ProcessGroupStrategy):
    def __init__(self, device: torch.device, config: FsdpConfig) -> None:
        super().__init__(device)
        self._config = config
        self._running_units: list[FSDPModule] | None = None
        """The units that a forward pass runs, in their order. A model's vision layers, for one, are not among them."""
        self._fp32_sums: dict[torch.nn.Parameter, torch.Tensor] = {}
        # transformers would take this to mean that rank 0 alone reads the weights, and leave the others' empty.
        os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)

    def placement(self, spec: Spec) -> Placement:
        # Layers are quantised later, in `distribute`, because transformers' 4-bit storage cannot be sharded.
        placement = replace(Placement.for_training(spec, self.device), quantization=None)
        return replace(placement, device=None) if self._config.fsdp_cpu_ram_efficient_loading else placement

    def distribute(self, model: CausalLM, spec: Spec, notice: Notice) -> None:
        """Convert, quantise and shard the model one unit at a time, so that no rank ever holds all of it."""
        # Gathering fp32 weights for autocast to convert would leave its copies, whole, on every rank until backward.
        gather_dtype = DTYPES[spec.precision] if spec.method == "full" else None
        reduce_dtype = torch.bfloat16 if spec.has_bf16_weights else torch.float32
        pins_memory = capabilities(self.device).can_offload
        shard = partial(
            fully_shard,
            mesh=init_device_mesh(self.device.type, (self.world_size,)),
            reshard_after_forward=self._config.fsdp_reshard_after_forward,
            mp_policy=MixedPrecisionPolicy(gather_dtype, reduce_dtype, cast_forward_inputs=False),
            offload_policy=CPUOffloadPolicy(pins_memory) if self._config.fsdp_offload_params else OffloadPolicy(),
        )
        placement = Placement.for_training(spec, self.device)
        self._root = model
        model.device = self.device
        model.is_sharded = True
        self._units = self._units_below_root(model, notice)
        for unit in [*self._units, model]:
            self._materialise(unit, model, placement)
            sharded = shard(unit, ignored_params=set(filter(is_placeholder, unit.parameters())))
            if capabilities(self.device).is_cpu:
                # In torch 2.8, gloo's reduce-scatter sums when it is asked for the mean. This way FSDP itself divides.
                sharded.set_force_sum_reduction_for_comms(True)
        for method_name in model.ENTRY_POINTS:
            register_fsdp_forward_method(model, method_name)
        if not self._config.fsdp_reshard_after_forward:
            _reshard_after_inference(model)
        self._parameters = list(model.trainable_parameters().values())
        self._sums_in_fp32 = spec.has_bf16_weights and spec.gradient_sum == "fp32"
        self._reduces_once = spec.holds_unsharded_gradients
        if spec.fsdp_reduce_once and not self._reduces_once:
            notice("FSDP reduces after each micro-batch, since reducing once would defeat gradient_sum=fp32.")

    def token_logprobs(self, model: Model, batch: MicroBatch, token_weights: torch.Tensor | None) -> torch.Tensor:
        """Run the model. The first pass shows the order of its units, and from then on each prefetches the next.

        FSDP itself prefetches in the backward pass, in the reverse of the forward pass's order.
        """
        if self._running_units is not None:
            return super().token_logprobs(model, batch, token_weights)
        calls: list[FSDPModule] = []
        with ExitStack() as hooks:
            for unit in self._units:
                hooks.enter_context(unit.register_forward_pre_hook(lambda module, _: calls.append(module)))
            logprobs = super().token_logprobs(model, batch, token_weights)
        # A unit that runs twice counts where it runs last, so that no pass ends with a prefetch that it has not used.
        order = list(dict.fromkeys(reversed(calls)))[::-1]
        for current, following in pairwise(order):
            current.set_modules_to_forward_prefetch([following])
        self._running_units = [cast(FSDPModule, self._root), *order]
        return logprobs

    def backward(self, loss: torch.Tensor, loss_scale: float, is_last: bool) -> None:
        """Reduce the gradients after each micro-batch, or only after the last if the plan keeps them unsharded."""
        # FSDP fails if a unit that has never run is told to hold its gradients back.
        holding = (self._running_units or []) if self._reduces_once and not is_last else []
        for unit in holding:
            unit.set_requires_gradient_sync(False, recurse=False)
        try:
            super().backward(loss, loss_scale * self.world_size, is_last)  # FSDP takes the mean over the ranks.
        finally:
            for unit in holding:
                unit.set_requires_gradient_sync(True, recurse=False)
        if self._sums_in_fp32:
            self._accumulate_in_fp32(is_last)

    def discard_pending_gradients(self) -> None:
        self._fp32_sums.clear()
        abandon_step(self._root)

    def failing_together(self) -> AbstractContextManager[None]:
        return failing_together(self._root, self.any_rank)

    def _units_below_root(self, model: CausalLM, notice: Notice) -> list[torch.nn.Module]:
        """Return the modules that are gathered one at a time. The root keeps the rest: the head and the last norm."""
        if self._config.fsdp_auto_wrap_policy == "NO_WRAP":
            return []
        units = _transformer_blocks(model.model)
        if not units:
            notice(
                "The model has no repeated layers to shard one by one, so each device holds all of it while it runs."
            )
        embedding = model.model.get_input_embeddings()
        is_tied = stored_weight(embedding) is stored_weight(model.head)
        if not is_tied and type(embedding).__name__.endswith("Embedding"):
            units.append(embedding)
        return units

    def _materialise(self, unit: torch.nn.Module, model: CausalLM, placement: Placement) -> None:
        """Quantise and convert a unit's weights, and move them to the device. What is sharded already is skipped."""
        if placement.quantization:
            quantise(unit, model.head, placement.quantization, placement.dtype, self.device)
        for parameter in unit.parameters():
            if type(parameter) is torch.nn.Parameter:
                is_adapter = parameter.requires_grad and model.has_adapter
                parameter.data = parameter.data.to(self.device, torch.float32 if is_adapter else placement.dtype)

    def _accumulate_in_fp32(self, is_last: bool) -> None:
        """Move the bf16 gradients into fp32 sums, and after the last micro-batch make those sums the gradients."""
        for parameter in self._parameters:
            if (gradient := parameter.grad) is not None:
                earlier = self._fp32_sums.get(parameter)
                self._fp32_sums[parameter] = gradient.float() if earlier is None else earlier.add_(gradient)
                parameter.grad = None
        while is_last and self._fp32_sums:
            parameter, total = self._fp32_sums.popitem()
            parameter.grad_dtype = None
            parameter.grad = total


def _reshard_after_inference(model: CausalLM) -> None:
    """Shard the weights again after a pass without gradients, since FSDP would wait for a backward pass to do so."""

    def reshard(*_: object) -> None:
        if not torch.is_grad_enabled():
            for module in model.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()

    def call_and_reshard(method: Callable[..., torch.Tensor], *args: object, **kwargs: object) -> torch.Tensor:
        output = method(*args, **kwargs)
        reshard()
        return output

    model.register_forward_hook(reshard)
    for method_name in model.ENTRY_POINTS:
        setattr(model, method_name, partial(call_and_reshard, getattr(model, method_name)))


def _transformer_blocks(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Return the blocks that transformers says must not be split, or else the members of the largest module list."""
    block_names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    blocks = [block for members in lists for block in members if type(block).__name__ in block_names]
    return blocks or list(max(lists, key=lambda members: sum(p.numel() for p in members.parameters()), default=[]))


@contextmanager
def failing_together(root: nn.Module, any_rank: Callable[[bool], bool]) -> Iterator[None]:
    """Have the ranks check for a failure before each of FSDP's collectives, and leave the model usable after one."""

    def after_check(method: Callable[..., None], *args: object, **kwargs: object) -> None:
        check()
        method(*args, **kwargs)

    with leaving_together(any_rank, recover=partial(abandon_step, root)) as check, ExitStack() as undo:
        for group, name in product(_parameter_groups(root), _METHODS_WITH_A_COLLECTIVE):
            undo.enter_context(replacing(group, name, partial(after_check, getattr(group, name))))
        yield


def abandon_step(root: nn.Module) -> None:
    """Drop the gradients that are not reduced yet, and shard every weight again. No collective is started.

    After a pass that raised, FSDP would otherwise keep some layers gathered, and skip the next backward pass's end.
    """
    assert isinstance(root, FSDPModule)
    root_state = root._get_fsdp_state()
    if not root_state._is_root:  # The model has never run.
        return
    for parameter in (parameter for group in _parameter_groups(root) for parameter in group.fsdp_params):
        parameter.unsharded_accumulated_grad = None
        if hasattr(parameter, "_unsharded_param"):  # A layer that has never run has none.
            parameter._unsharded_param.grad = None
    # FSDP runs this at the end of a backward pass. With no gradients to reduce, it only tidies up.
    root_state._root_post_backward_final_callback()
    root_state._state_ctx.iter_forward_root = None


def _parameter_groups(root: nn.Module) -> list[Any]:
    """Return FSDP's parameter groups, of which each unit with weights of its own has one."""
    states = (module._get_fsdp_state() for module in root.modules() if isinstance(module, FSDPModule))
    return [state._fsdp_param_group for state in states if state._fsdp_param_group]

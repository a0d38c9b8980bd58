"""Data parallelism: every rank holds the whole model, and the gradients are all-reduced during a step's last backward.

Collectives are matched by their order, so all ranks launch the same buckets in the same order. A bucket is launched
once its gradients are complete and the buckets before it have been launched.
"""

from collections import deque
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from finetune_engine.contract.sizes import DDP_BUFFERS, ddp_bucket_elements
from finetune_engine.contract.spec import Spec
from finetune_engine.model.causal_lm import CausalLM
from finetune_engine.train.distributed.base import Notice
from finetune_engine.train.distributed.process_group import ProcessGroupStrategy

Bucket = list[torch.nn.Parameter]


class Ddp(ProcessGroupStrategy):
    """DDP without torch's wrapper, whose buckets take the weights' dtype and so cannot sum bf16 gradients in fp32."""

    ranks_can_work_alone = True

    def distribute(self, model: CausalLM, spec: Spec, notice: Notice) -> None:
        super().distribute(model, spec, notice)
        self.shard = 0 if self.rank == 0 else None
        self._buckets = _make_buckets(list(model.trainable_parameters().values()))
        self._late: set[int] = set()
        """The buckets that some rank's last backward pass did not complete. They would hold up those after them."""

    def backward(self, loss: torch.Tensor, loss_scale: float, is_last: bool) -> None:
        if not is_last:
            super().backward(loss, loss_scale, is_last)
            return
        reducer = _Reducer(self._buckets, [index for index in range(len(self._buckets)) if index not in self._late])
        with reducer.hooks():
            super().backward(loss, loss_scale, is_last)
        # Another rank may be waiting for these buckets within its backward pass, so they go before any exchange.
        reducer.launch_queued()

        used = self._on_any_rank([p not in reducer.zero_filled and p.grad is not None for p in self._parameters()])
        unused = {parameter for parameter, is_used in zip(self._parameters(), used, strict=True) if not is_used}
        for index in sorted(self._late):
            if not unused.issuperset(self._buckets[index]):
                reducer.launch(self._buckets[index])
        is_late = self._on_any_rank([count > 0 for count in reducer.missing_counts])
        self._late = {index for index, flag in enumerate(is_late) if flag}
        reducer.finish()
        for parameter in unused:  # The optimizer must skip it, as it would in one process.
            parameter.grad = None

    def full_state_dict(self, model: CausalLM) -> None:
        """Return None, since rank 0's weights are unsharded already."""

    def _parameters(self) -> list[torch.nn.Parameter]:
        return [parameter for bucket in self._buckets for parameter in bucket]

    def _on_any_rank(self, flags: list[bool]) -> list[bool]:
        """Return, for each flag, whether any rank has set it."""
        counts = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(counts, group=self._host_group)
        return [count > 0 for count in counts.tolist()]


class _BufferInFlight(NamedTuple):
    """A running all-reduce of `flat`, which is a copy of `gradients`."""

    work: dist.Work
    flat: torch.Tensor
    gradients: list[torch.Tensor]


class _Reducer:
    """Sums one step's gradients over the ranks, without waiting for a bucket until its result or memory is needed."""

    def __init__(self, buckets: list[Bucket], order: list[int]) -> None:
        """`order` lists the buckets to launch during the backward pass."""
        self._buckets = buckets
        self._queue = deque(order)
        self._in_place: list[dist.Work] = []
        self._buffers: deque[_BufferInFlight] = deque()
        self.missing_counts = [len(bucket) for bucket in buckets]
        """For each bucket, the number of parameters that the backward pass has not reached."""
        self.zero_filled: set[torch.nn.Parameter] = set()
        """The parameters that had no gradient on this rank, such as an expert that had no tokens."""

    def hooks(self) -> ExitStack:
        """Return a context in which a backward pass launches the buckets that it completes.

        autograd calls a parameter's hook once, after all its uses, also if it is tied or its layer is checkpointed.
        """
        stack = ExitStack()
        for index, bucket in enumerate(self._buckets):
            hook = partial(self._on_gradient, index)
            for parameter in bucket:
                stack.enter_context(parameter.register_post_accumulate_grad_hook(hook))
        return stack

    def launch_queued(self) -> None:
        while self._queue:
            self.launch(self._buckets[self._queue.popleft()])

    def launch(self, bucket: Bucket) -> None:
        """Start a bucket's all-reduce. A lone gradient is summed in place, and several go through a flat copy."""
        gradients = [self._gradient(parameter) for parameter in bucket]
        if len(gradients) == 1 and gradients[0].is_contiguous():
            self._in_place.append(dist.all_reduce(gradients[0], async_op=True))
            return
        if len(self._buffers) == DDP_BUFFERS:
            self._finish_oldest_buffer()
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        self._buffers.append(_BufferInFlight(dist.all_reduce(flat, async_op=True), flat, gradients))

    def finish(self) -> None:
        """Wait for every sum. With NCCL it is the device's stream that waits, and the host goes on."""
        while self._buffers:
            self._finish_oldest_buffer()
        for work in self._in_place:
            work.wait()

    def _on_gradient(self, index: int, _: torch.Tensor) -> None:
        self.missing_counts[index] -= 1
        while self._queue and self.missing_counts[self._queue[0]] == 0:
            self.launch(self._buckets[self._queue.popleft()])

    def _gradient(self, parameter: torch.nn.Parameter) -> torch.Tensor:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter, dtype=_gradient_dtype(parameter))
            self.zero_filled.add(parameter)
        return parameter.grad

    def _finish_oldest_buffer(self) -> None:
        work, flat, gradients = self._buffers.popleft()
        work.wait()
        parts = flat.split([gradient.numel() for gradient in gradients])
        sums = [part.view_as(gradient) for part, gradient in zip(parts, gradients, strict=True)]
        torch._foreach_copy_(gradients, sums)


def _make_buckets(parameters: list[torch.nn.Parameter]) -> list[Bucket]:
    """Group the parameters from last to first, which is about the order in which a backward pass reaches them.

    The buckets never change, so that a resumed run adds the ranks' gradients in the same order as an unbroken one.
    """
    capacity = ddp_bucket_elements(sum(parameter.numel() for parameter in parameters))
    buckets: list[Bucket] = []
    room = 0
    for parameter in reversed(parameters):
        if not buckets or parameter.numel() > room or _gradient_dtype(parameter) != _gradient_dtype(buckets[-1][0]):
            buckets.append([])
            room = capacity
        buckets[-1].append(parameter)
        room -= parameter.numel()
    return buckets


def _gradient_dtype(parameter: torch.nn.Parameter) -> torch.dtype:
    # Before torch 2.10 there is no `grad_dtype`, and a gradient always has its parameter's dtype.
    return getattr(parameter, "grad_dtype", None) or parameter.dtype

"""Pipeline parallelism: each rank holds a run of the layers, and micro-batches keep all of them at work.

The schedule is 1F1B. A stage runs forward passes until `Stage.micro_batches_in_flight` are waiting, and then one
backward pass before each further one. torch's own pipelining is not used, since it needs the same number of
micro-batches in each step, all of one shape, and a model that has been cut into modules.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.pipeline import Stage, split_error
from finetune_engine.contract.spec import Spec
from finetune_engine.hardware.device import synchronize
from finetune_engine.model.base import Model
from finetune_engine.model.batch import MicroBatch
from finetune_engine.model.batcher import Batcher
from finetune_engine.model.causal_lm import CausalLM
from finetune_engine.model.layer_split import LayerSplit
from finetune_engine.model.loading.placement import Placement
from finetune_engine.model.loading.save import StateDict, state_dict_to_save
from finetune_engine.model.ops.kernel import replacing
from finetune_engine.model.structure.facts import describe_model
from finetune_engine.train.distributed.base import Notice
from finetune_engine.train.distributed.process_group import HOST_TIMEOUT, ProcessGroupStrategy, leaving_together

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Pipeline(ProcessGroupStrategy):
    """Only the last stage has a micro-batch's labels. Elsewhere its loss is zero, and only starts the backward pass.

    Passes that do not come through this class, such as the probe's and generation's, run one at a time, and give every
    rank the result.
    """

    def __init__(self, device: torch.device, head_cost: float) -> None:
        super().__init__(device)
        self._stage = Stage(self.rank, self.world_size, head_cost)
        self._channel = _Channel(device)
        self._waiting: deque[torch.Tensor] = deque()
        """The scaled losses of the micro-batches whose backward pass has not run here."""
        self._is_overlapping = False
        self._before_exchange: Callable[[], None] = lambda: None

    def placement(self, spec: Spec) -> Placement:
        if error := split_error(describe_model(spec), self.world_size):  # A resume may have chosen this strategy.
            raise error
        return replace(super().placement(spec), stage=self._stage)

    def distribute(self, model: CausalLM, spec: Spec, notice: Notice) -> None:
        model.split = split = LayerSplit(model.model, self._stage, self)
        model.is_sharded = True
        parameters = model.trainable_parameters()
        if self.any_rank(not any(map(split.is_own, parameters))):
            cause = "None of one stage's layers has an adapter."
            raise InputError("A device would learn nothing", cause, "Leave lora.targets unset, or use strategy=fsdp.")
        self._replicated = [parameter for name, parameter in parameters.items() if split.is_replicated(name)]
        super().distribute(model, spec, notice)

    def share_of(self, batcher: Batcher) -> Batcher:
        return replace(batcher, stage=self._stage)

    def token_logprobs(self, model: Model, batch: MicroBatch, token_weights: torch.Tensor | None) -> torch.Tensor:
        with replacing(self, "_is_overlapping", True):
            return super().token_logprobs(model, batch, token_weights)

    def token_predictions(self, model: CausalLM, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
        with replacing(self, "_is_overlapping", True):
            return super().token_predictions(model, batch)

    def backward(self, loss: torch.Tensor, loss_scale: float, is_last: bool) -> None:
        """Run the backward passes that are due, which on any stage but the last are those of earlier micro-batches."""
        self._waiting.append(loss * loss_scale)
        if len(self._waiting) == self._stage.micro_batches_in_flight:
            self._waiting.popleft().backward()
        # A micro-batch takes up to three sends, and one that is older than any in flight has been received.
        self._channel.finish_sends(but_the_last=3 * (self._stage._replace(rank=0).micro_batches_in_flight + 1))
        if is_last:
            self._drain()
            self._sum_replicated_gradients()

    def discard_pending_gradients(self) -> None:
        """Run the waiting backward passes all the same, since their gradients have been sent."""
        self._drain()

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        def check_after_the_device() -> None:
            synchronize(self.device)  # A kernel's fault would otherwise be raised by a send that another rank awaits.
            check()

        with leaving_together(self.any_rank) as check, replacing(self, "_before_exchange", check_after_the_device):
            yield

    def full_state_dict(self, model: CausalLM) -> StateDict | None:
        assert model.split
        state = state_dict_to_save(model)
        own = {name: tensor.detach() for name, tensor in state.items() if model.split.is_own(name)}
        listed = self.all_gather({name: (tensor.shape, tensor.dtype) for name, tensor in own.items()})
        if self.rank:
            for tensor in own.values():
                self._channel.send(tensor, 0)
                self._channel.finish_sends()
            return None
        for rank, tensors in enumerate(listed[1:], 1):
            state |= {name: self._channel.receive_on_host(*form, rank) for name, form in tensors.items()}
        return state

    def hand_over(self, rank: int, hidden_states: torch.Tensor) -> torch.Tensor:
        """After the last stage, the hidden states go to all the others, unless passes are overlapping."""
        is_after_last = rank == self.world_size - 1
        if is_after_last and self._is_overlapping:
            return hidden_states
        receivers = range(rank) if is_after_last else [rank + 1]
        # Without gradients nothing comes back, so only its own last send keeps a stage from running far ahead.
        if not torch.is_grad_enabled():
            self._channel.finish_sends()
        anchor = torch.empty(0, requires_grad=True)
        output: torch.Tensor = _Boundary.apply(self, rank, receivers, hidden_states, anchor)  # type: ignore[no-untyped-call]
        return output

    def close(self) -> None:
        self._channel.finish_sends()
        super().close()

    def _drain(self) -> None:
        while self._waiting:
            self._waiting.popleft().backward()
        self._channel.finish_sends()

    def _sum_replicated_gradients(self) -> None:
        """The first stage has the embedding's gradient and the last has the head's. Every rank takes their step."""
        if not self._replicated:
            return
        by_rank = self.all_gather([None if one.grad is None else one.grad.dtype for one in self._replicated])
        for parameter, dtypes in zip(self._replicated, zip(*by_rank, strict=True), strict=True):
            if dtype := next(filter(None, dtypes), None):  # The optimizer must skip one that no stage has used.
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter, dtype=dtype)
                self.all_reduce(parameter.grad)


class _Boundary(torch.autograd.Function):
    """Sends hidden states from one rank to others. Between two stages, their gradient comes back the same way.

    Every rank has this node in its graph, so that all of them pass the boundaries in the same order. `anchor` keeps it
    there where the layers before it are another rank's, and so need no gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        pipeline: Pipeline,
        sender: int,
        receivers: list[int],
        hidden_states: torch.Tensor,
        anchor: torch.Tensor,
    ) -> torch.Tensor:
        ctx.pipeline, ctx.sender = pipeline, sender
        channel = pipeline._channel
        pipeline._before_exchange()
        if pipeline.rank in receivers:
            # The dtype is the sender's, whose residual stream may have been widened against overflow.
            dtype = _DTYPES[int(channel.receive_on_host((), torch.int64, sender))]
            return channel.receive(hidden_states.shape, dtype, sender)
        for receiver in receivers if pipeline.rank == sender else ():
            channel.send(torch.tensor(_DTYPES.index(hidden_states.dtype)), receiver)
            channel.send(hidden_states, receiver)
        return hidden_states.view_as(hidden_states)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        pipeline, sender = ctx.pipeline, ctx.sender
        grad_input = None
        if sender == pipeline.world_size - 1:
            grad_input = grad_output if pipeline.rank == sender else None
        else:
            pipeline._before_exchange()
            if pipeline.rank == sender:
                grad_input = pipeline._channel.receive(grad_output.shape, grad_output.dtype, sender + 1)
            elif pipeline.rank == sender + 1:
                pipeline._channel.send(grad_output, sender)
        return None, None, None, grad_input, None


@dataclass
class _Channel:
    """Sends tensors between two ranks through host memory, in order, and without waiting for the receiver.

    A send on the device would hold a kernel open until it was received. Two ranks that each had one open would deadlock
    as soon as both synchronised, as CUDA does to free memory or to load a kernel. A micro-batch's hidden states take a
    few megabytes, and cards such as Kaggle's have no path between them but the host's.
    """

    device: torch.device
    _group: dist.ProcessGroup = field(default_factory=lambda: dist.new_group(backend="gloo", timeout=HOST_TIMEOUT))
    _sends: deque[dist.Work | None] = field(default_factory=deque)

    def send(self, tensor: torch.Tensor, rank: int) -> None:
        copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        self._sends.append(dist.isend(copy, rank, self._group))

    def finish_sends(self, but_the_last: int = 0) -> None:
        """Wait for the oldest sends, which frees their copies."""
        while len(self._sends) > but_the_last:
            if work := self._sends.popleft():
                work.wait()

    def receive_on_host(self, shape: tuple[int, ...], dtype: torch.dtype, rank: int) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype)
        dist.recv(tensor, rank, self._group)
        return tensor

    def receive(self, shape: tuple[int, ...], dtype: torch.dtype, rank: int) -> torch.Tensor:
        return self.receive_on_host(shape, dtype, rank).to(self.device, non_blocking=True)

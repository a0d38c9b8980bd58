"""Data parallelism: every rank holds the whole model, and the gradients are all-reduced once a step."""

import torch
import torch.distributed as dist

from finetune_engine.contract.sizes import DDP_BUCKET_ELEMENTS
from finetune_engine.contract.spec import Spec
from finetune_engine.model.causal_lm import CausalLM
from finetune_engine.train.distributed.base import Notice
from finetune_engine.train.distributed.process_group import ProcessGroupStrategy


class Ddp(ProcessGroupStrategy):
    """DDP without torch's wrapper, whose buckets take the weights' dtype and so cannot sum bf16 gradients in fp32."""

    def distribute(self, model: CausalLM, spec: Spec, notice: Notice) -> None:
        super().distribute(model, spec, notice)
        self.shard = 0 if self.rank == 0 else None
        self._parameters = list(model.trainable_parameters().values())

    def backward(self, loss: torch.Tensor, loss_scale: float, is_last: bool) -> None:
        super().backward(loss, loss_scale, is_last)
        if not is_last:
            return
        bucket: list[torch.Tensor] = []
        bucket_elements = 0
        for gradient in self._gradients_of_any_rank():
            if gradient.numel() >= DDP_BUCKET_ELEMENTS:
                dist.all_reduce(gradient)
                continue
            if bucket_elements >= DDP_BUCKET_ELEMENTS or (bucket and gradient.dtype != bucket[0].dtype):
                _all_reduce_bucket(bucket)
                bucket = []
                bucket_elements = 0
            bucket.append(gradient)
            bucket_elements += gradient.numel()
        if bucket:
            _all_reduce_bucket(bucket)

    def full_state_dict(self, model: CausalLM) -> None:
        """Return None, since rank 0 holds the whole model already."""

    def _gradients_of_any_rank(self) -> list[torch.Tensor]:
        """Return the same list of gradients on every rank, although an expert may have had tokens on only some."""
        ranks_using = torch.tensor([parameter.grad is not None for parameter in self._parameters], dtype=torch.int32)
        dist.all_reduce(ranks_using, group=self._host_group)
        for parameter, count in zip(self._parameters, ranks_using.tolist(), strict=True):
            if count and parameter.grad is None:
                # Before torch 2.10 there is no `grad_dtype`, and a gradient always has its parameter's dtype.
                parameter.grad = torch.zeros_like(parameter, dtype=getattr(parameter, "grad_dtype", None))
        return [parameter.grad for parameter in self._parameters if parameter.grad is not None]


def _all_reduce_bucket(gradients: list[torch.Tensor]) -> None:
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    dist.all_reduce(flat)
    parts = flat.split([gradient.numel() for gradient in gradients])
    torch._foreach_copy_(gradients, [part.view_as(gradient) for part, gradient in zip(parts, gradients, strict=True)])

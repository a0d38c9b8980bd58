"""Every rank holds the whole model, and the gradients are summed once a step."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from finetune_engine.contract.sizes import DDP_BUCKET_ELEMENTS
from finetune_engine.contract.spec import Spec
from finetune_engine.train.distributed.process_group import Group
from finetune_engine.train.model import Trainee
from finetune_engine.train.optimizer import Updater


class Ddp(Group):
    """Without torch's wrapper, whose buckets take the weights' dtype and so cannot sum bf16 gradients in fp32."""

    def prepare(self, spec: Spec, trainee: Trainee, notice: Callable[[str], None]) -> tuple[torch.nn.Module, Updater]:
        self.shard = 0 if self.rank == 0 else None
        self._parameters = list(trainee.trainable().values())
        return super().prepare(spec, trainee, notice)

    def backward(self, loss: torch.Tensor, scale: float, is_last: bool) -> None:
        super().backward(loss, scale, is_last)
        if not is_last:
            return
        bucket: list[torch.Tensor] = []
        size = 0
        for gradient in self._gradients():
            if gradient.numel() >= DDP_BUCKET_ELEMENTS:
                dist.all_reduce(gradient)
                continue
            if size >= DDP_BUCKET_ELEMENTS or (bucket and gradient.dtype != bucket[0].dtype):
                _sum_together(bucket)
                bucket, size = [], 0
            bucket.append(gradient)
            size += gradient.numel()
        if bucket:
            _sum_together(bucket)

    def whole_weights(self, trainee: Trainee) -> None:
        """Rank 0 has them already."""

    def _gradients(self) -> list[torch.Tensor]:
        """The same list on every rank, although an expert may have had tokens on only some of them."""
        used = torch.tensor([parameter.grad is not None for parameter in self._parameters], dtype=torch.int32)
        dist.all_reduce(used, group=self._hosts)
        for parameter, count in zip(self._parameters, used.tolist(), strict=True):
            if count and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype)
        return [parameter.grad for parameter in self._parameters if parameter.grad is not None]


def _sum_together(gradients: list[torch.Tensor]) -> None:
    dist.all_reduce(flat := torch.cat([gradient.flatten() for gradient in gradients]))
    parts = flat.split([gradient.numel() for gradient in gradients])
    torch._foreach_copy_(gradients, [part.view_as(gradient) for part, gradient in zip(parts, gradients, strict=True)])

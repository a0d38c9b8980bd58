"""What the strategies for several processes share."""

import datetime
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from finetune_engine.train.distributed.base import Strategy, Value
from finetune_engine.train.model import Trainee
from finetune_engine.util.disk import atomic_dir, staging_path

_PATIENCE = datetime.timedelta(hours=12)
"""A rank may wait this long for another's download or save. A dead one is noticed at once, by its closed socket."""


class Group(Strategy):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.shard = self.rank
        # Flags and reports go between the hosts, so that they never make a device wait.
        self._hosts = dist.new_group(backend="gloo", timeout=_PATIENCE)

    def sum(self, value: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(value)
        return value

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.world_size
        dist.all_gather_object(values, value, self._hosts)
        return values

    def any(self, flag: bool) -> bool:
        dist.all_reduce(count := torch.tensor(int(flag)), group=self._hosts)
        return bool(count)

    def whole_weights(self, trainee: Trainee) -> dict[str, torch.Tensor] | None:
        copies: dict[int, torch.Tensor] = {}
        state = trainee.state_to_save()
        for tensor in state.values():
            if id(tensor) not in copies:  # Tied weights stay one tensor.
                whole = tensor.detach()
                if isinstance(whole, DTensor):
                    whole = cast(DTensor, whole.to(self.device)).full_tensor()
                copies[id(tensor)] = whole.to("cpu", copy=True) if self.rank == 0 else torch.empty(0)
        return {name: copies[id(tensor)] for name, tensor in state.items()}

    @contextmanager
    def written_together(self, target: Path) -> Iterator[Path]:
        with atomic_dir(target) if self.rank == 0 else _already_staged(target) as staged:
            self.gather("staged")
            yield staged
            self.gather("written")
        self.gather("published")

    def close(self) -> None:
        self.gather("done")
        dist.destroy_process_group()


@contextmanager
def _already_staged(target: Path) -> Iterator[Path]:
    yield staging_path(target)

"""One process on one device, and the interface of every strategy."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import torch

from finetune_engine.contract.spec import Spec
from finetune_engine.hardware.device import capabilities
from finetune_engine.train.model import Trainee
from finetune_engine.train.optimizer import Updater, make_updater
from finetune_engine.util.disk import atomic_dir

Value = TypeVar("Value")


class Strategy:
    rank, world_size = 0, 1
    shard: int | None = 0
    """The part of a checkpoint that this rank writes, if any."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.load_device: torch.device | None = device
        """None leaves the weights in their files, for `prepare` to take piece by piece."""
        self.has_fixed_shapes = capabilities(device).needs_fixed_shapes

    def prepare(self, spec: Spec, trainee: Trainee, notice: Callable[[str], None]) -> tuple[torch.nn.Module, Updater]:
        """The module to call for training and evaluation, and what steps its weights."""
        return trainee.loss, make_updater(spec, trainee.trainable(), trainee.embedding_ids(), notice)

    def backward(self, loss: torch.Tensor, scale: float, is_last: bool) -> None:
        """Add one micro-batch's gradients, times `scale`. After the last, they are the sum over every rank."""
        (loss * scale).backward()

    def end_rehearsal(self) -> None:
        """Drop what `backward` has held back for a last micro-batch that will not come."""

    def whole_weights(self, trainee: Trainee) -> dict[str, torch.Tensor] | None:
        """On rank 0, the state to save; or None where that is simply the model's own."""
        return None

    def sum(self, value: torch.Tensor) -> torch.Tensor:
        return value

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank. It also makes them wait for each other, for as long as it takes."""
        return [value]

    def any(self, flag: bool) -> bool:
        """Whether it holds on some rank, so that all of them act alike."""
        return flag

    @contextmanager
    def written_together(self, target: Path) -> Iterator[Path]:
        """`atomic_dir`, for a folder that every rank may add files to."""
        with atomic_dir(target) as staged:
            yield staged

    def close(self) -> None:
        """After a run that did not fail."""

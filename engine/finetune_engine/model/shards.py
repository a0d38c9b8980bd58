"""Named tensors in safetensors files for each rank. Any number of ranks can read what any number wrote."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor

from finetune_engine.contract.sizes import FILE_BYTES


def write_shard(folder: Path, kind: str, shard: int, tensors: Mapping[str, torch.Tensor]) -> None:
    """A split tensor gives this rank's rows. A whole one goes into shard 0 alone."""
    files: list[dict[str, torch.Tensor]] = [{}]
    addresses: set[int] = set()
    size = 0
    for name, tensor in tensors.items():
        local = tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]
        if local.numel() and (shard == 0 or isinstance(tensor, DTensor)):
            if size > FILE_BYTES:
                files, size = [*files, {}], 0
            # safetensors refuses a tensor that stands under two names, such as bitsandbytes' shared code tables.
            files[-1][name] = local.clone() if local.data_ptr() in addresses else local.contiguous()
            addresses.add(local.data_ptr())
            size += local.nbytes
    for number, own in enumerate(files):
        save_file(own, path := folder / f"{kind}-{shard:05}-{number:03}.safetensors")
        with path.open("rb") as file:  # Here, since the rank that publishes the folder may be on another machine.
            os.fsync(file.fileno())


class Shards:
    def __init__(self, files: list[Any]) -> None:
        self._holders: dict[str, list[Any]] = {}
        for file in files:
            for name in file.keys():  # noqa: SIM118 - not a dict
                self._holders.setdefault(name, []).append(file)
        self.names = list(self._holders)

    def scalar(self, name: str) -> torch.Tensor:
        value: torch.Tensor = self._holders[name][0].get_tensor(name)
        return value

    @torch.no_grad()
    def read_into(self, name: str, target: torch.Tensor) -> None:
        """Fill `target`, or this rank's rows of it."""
        if name not in self._holders:
            raise ValueError(f"It lacks {name}.")
        if target.ndim == 0:
            target.copy_(self.scalar(name))
            return
        local, first = target, 0
        if isinstance(target, DTensor):
            mesh = target.device_mesh
            local, first = target.to_local(), mesh.get_local_rank() * -(-len(target) // mesh.size())
        start = 0
        for file in self._holders[name]:
            piece = file.get_slice(name)
            end = start + piece.get_shape()[0]
            if (low := max(start, first)) < (high := min(end, first + len(local))):
                local[low - first : high - first].copy_(piece[low - start : high - start])
            start = end
        if start != len(target):
            raise ValueError(f"It has {start} of the {len(target)} rows of {name}.")


@contextlib.contextmanager
def open_shards(folder: Path, kind: str) -> Iterator[Shards]:
    with contextlib.ExitStack() as stack:
        if not (paths := sorted(folder.glob(f"{kind}-*.safetensors"))):
            raise ValueError(f"It has no {kind} files.")
        yield Shards([stack.enter_context(safe_open(path, "pt")) for path in paths])

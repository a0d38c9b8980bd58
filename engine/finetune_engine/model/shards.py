"""Named tensors in safetensors files, written by each rank. Any number of ranks can read what any number wrote."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor

from finetune_engine.contract.sizes import MAX_SHARD_BYTES
from finetune_engine.util.units import ceil_div


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's rows of a tensor that FSDP has sharded, and any other tensor as it is."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def write_shard(folder: Path, kind: str, shard: int, tensors: Mapping[str, torch.Tensor]) -> None:
    """Write this rank's rows of the sharded tensors. Tensors that are whole go into shard 0 alone."""
    files: list[dict[str, torch.Tensor]] = [{}]
    addresses: set[int] = set()
    file_bytes = 0
    for name, tensor in tensors.items():
        local = local_shard(tensor.detach())
        if local.numel() and (shard == 0 or isinstance(tensor, DTensor)):
            if file_bytes > MAX_SHARD_BYTES:
                files.append({})
                file_bytes = 0
            # safetensors refuses a tensor that stands under two names, such as bitsandbytes' shared code tables.
            files[-1][name] = local.clone() if local.data_ptr() in addresses else local.contiguous()
            addresses.add(local.data_ptr())
            file_bytes += local.nbytes
    for index, contents in enumerate(files):
        path = folder / f"{kind}-{shard:05}-{index:03}.safetensors"
        save_file(contents, path)
        with path.open("rb") as file:  # It is synced here, since the rank that publishes it may be on another machine.
            os.fsync(file.fileno())


class ShardReader:
    """Reads tensors whose rows may lie in several files."""

    def __init__(self, files: list[safe_open]) -> None:
        self._files_by_name: dict[str, list[safe_open]] = {}
        for file in files:
            for name in file.keys():  # noqa: SIM118 - it is not a dict
                self._files_by_name.setdefault(name, []).append(file)
        self.names = list(self._files_by_name)

    def scalar(self, name: str) -> torch.Tensor:
        value: torch.Tensor = self._files_by_name[name][0].get_tensor(name)
        return value

    @torch.no_grad()
    def read_into(self, name: str, target: torch.Tensor) -> None:
        """Fill `target`, or this rank's rows of it."""
        if name not in self._files_by_name:
            raise ValueError(f"The checkpoint lacks {name}.")
        if target.ndim == 0:
            target.copy_(self.scalar(name))
            return
        local = local_shard(target)
        first_row = 0
        if isinstance(target, DTensor):
            first_row = target.device_mesh.get_local_rank() * ceil_div(len(target), target.device_mesh.size())
        file_start = 0
        for file in self._files_by_name[name]:
            stored = file.get_slice(name)
            file_end = file_start + stored.get_shape()[0]
            start = max(file_start, first_row)
            end = min(file_end, first_row + len(local))
            if start < end:
                local[start - first_row : end - first_row].copy_(stored[start - file_start : end - file_start])
            file_start = file_end
        if file_start != len(target):
            raise ValueError(f"The checkpoint has {file_start} of the {len(target)} rows of {name}.")


@contextlib.contextmanager
def open_shards(folder: Path, kind: str) -> Iterator[ShardReader]:
    if not (paths := sorted(folder.glob(f"{kind}-*.safetensors"))):
        raise ValueError(f"The checkpoint has no {kind} files.")
    with contextlib.ExitStack() as stack:
        yield ShardReader([stack.enter_context(safe_open(path, "pt")) for path in paths])


def is_checkpoint(folder: Path) -> bool:
    """Return whether a folder holds weights in this format, and not as transformers or peft save them."""
    return any(folder.glob("weights-*.safetensors"))


def read_weights_into(parameters: Mapping[str, torch.nn.Parameter], checkpoint: Path) -> None:
    with open_shards(checkpoint, "weights") as weights:
        for name, parameter in parameters.items():
            weights.read_into(name, parameter)

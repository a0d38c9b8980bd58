"""Running out of memory: how it shows, and the next smaller settings, which give the same gradients."""

import re

import torch

from finetune_engine.contract.run_folder import OomFallback
from finetune_engine.contract.spec import Spec

_SIGNS = re.compile(r"can't allocate memory|bad_alloc|PT_DEVMEM|out of memory|ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    is_told = isinstance(error, RuntimeError) and bool(_SIGNS.search(str(error)))
    return is_told or isinstance(error, torch.OutOfMemoryError | MemoryError)


def next_retreat(spec: Spec, longest: int, can_checkpoint: bool) -> OomFallback | None:
    """The budget halves down to the longest example, and then every layer is recomputed. So retries are few."""
    in_use = min(spec.micro_batch_tokens, -(-spec.batch_size // spec.world_size) * longest)
    if in_use > longest:
        return OomFallback(key="micro_batch_tokens", value=max(longest, in_use // 2))
    if can_checkpoint and spec.activation_checkpointing is not True:
        return OomFallback(key="activation_checkpointing", value=True)
    return None

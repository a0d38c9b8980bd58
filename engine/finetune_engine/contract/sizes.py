"""Holds the sizes that the engine works in, and that the planner therefore has to know."""

LOGITS_AT_ONCE = {"cpu": 2**23, "card": 2**26}
DDP_BUCKET_ELEMENTS = 2**23
ZERO2_BUCKET_ELEMENTS = 50_000_000
FILE_BYTES = 2**31
"""Tensors are written in files of about this size, since each file passes through RAM whole."""
SHARED_TOKENS_FOR_ONE = 8
"""This many tokens of a shared prefix take the memory of one ordinary token, since each keeps its keys and values."""
SHARING_BATCH = 16
"""A data report measures shared prefixes in steps of this many examples."""
MAX_BF16_SUMS = 32
"""Gradients summed in bf16 err by about 0.5% over 16 micro-batches, and by 1.6% over 256."""


def logits_at_once(on_cpu: bool) -> int:
    """Return how many logits the fused head computes in one chunk."""
    return LOGITS_AT_ONCE["cpu" if on_cpu else "card"]

"""The kernels that a run tries, in the order in which they race."""

from finetune_engine.model.ops.kernel import Kernel
from finetune_engine.model.ops.varlen_attention import EFFICIENT_ATTENTION, FLASH_ATTENTION

KERNEL_GROUPS: list[tuple[Kernel, ...]] = [
    (EFFICIENT_ATTENTION, FLASH_ATTENTION),
]
"""Each group is timed as a whole against the best mode so far. Its members are checked for correctness one by one."""

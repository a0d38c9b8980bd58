"""The kernels that a run tries, in the order in which they race."""

from finetune_engine.model.ops.kernel import Kernel

KERNEL_GROUPS: list[tuple[Kernel, ...]] = []
"""Each group is timed as a whole against the best mode so far. Its members are checked for correctness one by one."""

"""The real engine, with a kernel that wins the race and then fails in the way that FAULT names, at step FAULT_STEP.

Step 0 is the race itself.
"""

import ctypes
import os
import resource
import sys

from finetune_engine.model.ops.kernel import Kernel
from finetune_engine.model.race import Race
from finetune_engine.train import kernel_choice
from finetune_engine.train.__main__ import main
from finetune_engine.train.trainer import Trainer


class FaultyKernel(Kernel):
    name = "faulty kernel"
    step = 0

    def applies_to(self, model, device, dtype):
        return True

    def installed(self, model):
        return model.get_decoder().norm.register_forward_hook(lambda *_: self.fail_if_due())

    def fail_if_due(self):
        is_last_rank = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
        if self.step != int(os.environ["FAULT_STEP"]) or not is_last_rank:
            return
        if os.environ["FAULT"] == "segfault":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        raise RuntimeError("CUDA error: an illegal memory access was encountered")


def train_step(trainer, step, real=Trainer.train_step):
    FaultyKernel.step = step
    return real(trainer, step)


Trainer.train_step = train_step
Race._speedup = lambda *_: 2.0
kernel_choice.KERNEL_GROUPS = [(FaultyKernel(),)]
sys.argv.append("cpu")
main()

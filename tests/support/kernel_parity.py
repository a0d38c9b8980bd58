"""Takes one step's gradients with and without kernels, for several run folders in one launch of two ranks.

A folder is named `<case>.<strategy>`, and gets the results as `results.pt`. The folders of one case must follow each
other, so that they share the compiler's graphs.
"""

import os
import sys
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from finetune_engine.contract.example import Example
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.model.base import REFERENCE_MODE
from finetune_engine.model.ops.compiled_layers import CompiledLayers
from finetune_engine.model.ops.varlen_attention import EFFICIENT_ATTENTION, FLASH_ATTENTION
from finetune_engine.model.tuning.probe import nonzero_adapter
from finetune_engine.model.tuning.race import FUSED_CROSS_ENTROPY, LIGER_KERNELS
from finetune_engine.train.distributed.base import Strategy
from finetune_engine.train.distributed.setup import create_strategy
from finetune_engine.train.startup.loading import load_trainer
from finetune_engine.train.telemetry import Reporter
from support import triton_on_cpu, varlen_operators

EXAMPLES = [
    Example.of_text(np.array(ids)) for ids in ([5, 9, 2, 7, 4, 8], [5, 9, 2, 7, 6, 3], [5, 9, 4, 3], [5, 9, 6, 8])
]
"""However they are spread over the ranks, each has a shared prefix. They are short, since the interpreter is slow."""

graph_calls = []


def counting_backend(graph, _):
    return lambda *inputs: graph_calls.append(graph) or graph.forward(*inputs)


def step(trainer, mode):
    """Return the loss with the whole gradients, and the kinds of kernel that really ran."""
    trainer.optimizer.zero_grad()
    trainer.model.set_forward_mode(mode)
    varlen_operators.calls.clear()
    graph_calls.clear()
    with triton_on_cpu.interpreted() as launches:
        loss = trainer.accumulate_gradients(EXAMPLES, trainer.state.scaler.scale)[0].item()
    trainer.model.set_forward_mode(REFERENCE_MODE)
    gradients = {name: parameter.grad for name, parameter in trainer.optimizer.parameters.items()}
    gradients = {name: g.full_tensor() if isinstance(g, DTensor) else g.clone() for name, g in gradients.items()}
    ran = {"cross-entropy" if "cross_entropy" in kernel.__name__ else "liger" for kernel, *_ in launches}
    return (loss, gradients), ran | {*varlen_operators.calls} | ({"compiled"} if graph_calls else set())


def compare(folder, strategy):
    trainer = load_trainer(folder, folder.read_spec(), strategy, Reporter(folder, is_silent=True))
    tuned = replace(trainer.model.mode, selective_recomputation=True)
    modes = {
        "plain": REFERENCE_MODE,
        "liger": replace(tuned, kernels=(FLASH_ATTENTION, *LIGER_KERNELS, FUSED_CROSS_ENTROPY)),
    }
    if "mixtral" not in folder.path.name:  # Layers with experts are not compiled.
        modes["compiled"] = replace(tuned, kernels=(EFFICIENT_ATTENTION, CompiledLayers(backend=counting_backend)))
    with nonzero_adapter(trainer.model):
        results = {name: step(trainer, mode) for name, mode in modes.items()}
    if strategy.rank == 0:
        torch.save(results, folder.path / "results.pt")


varlen_operators.register()
cases = groupby(map(RunFolder.open, sys.argv[1:]), lambda folder: folder.path.stem)
for index, (_, folders) in enumerate(cases):
    torch.compiler.reset()
    for folder in folders:
        spec = folder.read_spec()
        if spec.is_distributed:
            os.environ["ACCELERATE_USE_FSDP"] = str(spec.strategy == "fsdp").lower()
            ranks = create_strategy(spec, folder, "cpu")
            compare(folder, ranks)
        elif index % 2 == int(os.environ["RANK"]):  # The processes take turns at the runs that need only one.
            compare(folder, Strategy(torch.device("cpu")))
ranks.close()
os._exit(0)  # As the engine does.

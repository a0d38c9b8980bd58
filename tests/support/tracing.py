"""The engine's own forward and backward pass on fake tensors, for models that are too large to run here."""

import numpy as np
import torch
import transformers
from torch._subclasses import FakeTensorMode

from finetune_engine.model.batch import MicroBatch
from finetune_engine.model.causal_lm import SummedLoss
from finetune_engine.model.load import DTYPES, storage_dtype
from finetune_engine.model.ops.lora_linear import fuse_adapters
from finetune_engine.train.model import checkpoint_layers, with_adapter
from support.live_memory import LiveTensors


def traced_peak(folder, spec):
    """Of two micro-batches of one full-length example each, beside AdamW's moments."""
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=storage_dtype(spec))
        checkpoint_layers(model, spec)
        if spec.method != "full":
            fuse_adapters(model := with_adapter(model, spec, []))
    with FakeTensorMode(allow_non_fake_inputs=True):
        _make_fake(model)
        loss = SummedLoss(model, DTYPES[spec.precision]).train()
        loss.take("packed")
        loss.remakes = spec.uses_selective_recomputation(on_cpu=True)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        moments = [torch.empty_like(p, dtype=DTYPES[spec.optimizer_state]) for p in trained * 2]
        with LiveTensors([*model.parameters(), *moments]) as live:
            for _ in range(2):
                loss(MicroBatch.packed([(np.arange(spec.max_length),) * 2], torch.device("cpu"))).backward()
    return live.peak


def _make_fake(model):
    made = {}
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            new = torch.nn.Parameter(torch.empty(old.shape, dtype=old.dtype), old.requires_grad)
            setattr(module, name, made.setdefault(old, new))
        for name, old in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty(old.shape, dtype=old.dtype))

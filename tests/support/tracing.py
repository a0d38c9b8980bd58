"""The engine's own forward and backward pass on fake tensors, for models that are too large to run here."""

from unittest import mock

import numpy as np
import torch
import transformers
from torch._subclasses import FakeTensorMode

from finetune_engine.model.batch import MicroBatch
from finetune_engine.model.causal_lm import CausalLM, ForwardMode
from finetune_engine.model.load import set_activation_checkpointing
from finetune_engine.model.lora import add_new_adapter
from finetune_engine.model.ops import lora_linear
from finetune_engine.model.placement import DTYPES, Placement
from finetune_engine.train.objectives.sft import Sft
from support.live_memory import LiveTensors


def traced_peak(folder, spec):
    """Return the peak bytes of two micro-batches of one full-length example each, beside AdamW's moments.

    No fused kernel is used, as in the run that a plan must have room for.
    """
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=Placement.for_training(spec, None).dtype)
        if spec.method != "full":
            model = add_new_adapter(model, spec, [])
    # Fake tensors accept a matmul that the CPU lacks. That answer would be cached, and would fail later tests.
    as_on_a_cpu = mock.patch.object(lora_linear, "_can_multiply_into_fp32", return_value=False)
    with FakeTensorMode(allow_non_fake_inputs=True), as_on_a_cpu:
        _make_fake(model)
        causal_lm = CausalLM(model, DTYPES[spec.precision]).train()
        set_activation_checkpointing(causal_lm, spec)
        is_selective = spec.uses_selective_recomputation(on_cpu=True)
        causal_lm.set_forward_mode(ForwardMode("packed", selective_recomputation=is_selective))
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        moments = [torch.empty_like(p, dtype=DTYPES[spec.optimizer_state]) for p in trained * 2]
        with LiveTensors([*model.parameters(), *moments]) as live:
            for _ in range(2):
                batch = MicroBatch.packed([(np.arange(spec.max_length),) * 2], torch.device("cpu"))
                causal_lm.token_logprobs(batch, Sft().token_weights(batch)).sum().backward()
    return live.peak


def _make_fake(model):
    made = {}
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            new = torch.nn.Parameter(torch.empty(old.shape, dtype=old.dtype), old.requires_grad)
            setattr(module, name, made.setdefault(old, new))
        for name, old in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty(old.shape, dtype=old.dtype))

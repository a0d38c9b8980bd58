"""The engine's own loading, forward and backward pass on fake tensors, for models that are too large to run here."""

import contextlib
import math
from unittest import mock

import bitsandbytes
import numpy as np
import torch
from torch._subclasses import FakeTensorMode

from finetune_engine.contract.example import Example
from finetune_engine.hardware.backends import backend_named
from finetune_engine.hardware.gpu_table import machine_from_gpu_name
from finetune_engine.hardware.torch_build import installed_torch_version
from finetune_engine.model.base import ForwardMode
from finetune_engine.model.batch import MicroBatch
from finetune_engine.model.causal_lm import CausalLM
from finetune_engine.model.checkpointing import set_activation_checkpointing
from finetune_engine.model.loading import layerwise
from finetune_engine.model.loading.lora import add_new_adapter
from finetune_engine.model.loading.placement import DTYPES, Placement
from finetune_engine.model.ops import frozen_experts, lora_linear
from finetune_engine.model.structure.facts import describe_model, load_config
from finetune_engine.model.structure.linears import decoder_layers
from finetune_engine.model.weights import host_memory
from finetune_engine.model.weights.files import ModelFiles
from finetune_engine.model.weights.stored_tensors import StoredTensors
from finetune_engine.plan.estimates.activations import is_expected_to_overflow
from finetune_engine.plan.estimates.memory import estimate_memory
from finetune_engine.util.progress import ignore_progress
from support.helpers import plan_for, request_for
from support.large_models import CONFIGS, save_config
from support.live_memory import LiveTensors

CPU = torch.device("cpu")
ON_A_CPU = backend_named("cpu").capabilities()


def traced_peak(folder, spec, identity=ON_A_CPU, has_fp32_residual=False):
    """Return the device's peak bytes over two full micro-batches of full-length examples, beside AdamW's moments.

    No fused kernel is used, as in the run that a plan must have room for. A GPU's branches are taken if `identity` is
    a GPU's. What the engine keeps in host memory is not counted.
    """
    files = ModelFiles(folder, None)
    with _stand_ins(identity):
        loader = _WeightlessLoader(spec, files, load_config(spec, files), Placement.for_training(spec, CPU))
        with FakeTensorMode(allow_non_fake_inputs=True):
            model, _ = loader.load(ignore_progress)
            if spec.method != "full":
                model = add_new_adapter(model, spec, [])
            causal_lm = CausalLM(model, DTYPES[spec.precision]).train()
            set_activation_checkpointing(causal_lm, spec)
            if has_fp32_residual:  # Fake tensors have no values that could overflow.
                causal_lm.fp32_parts.add(next(iter(decoder_layers(model))))
            return _peak(causal_lm, spec, identity)


def estimate_and_trace(target, folder, layers=None):
    """Plan a large model for its small machine, and return the option, its estimated tensors and their traced peak.

    With `layers`, both figures are for that many layers, of which the same share is streamed and checkpointed.
    """
    machine = machine_from_gpu_name(target.hardware)
    config = CONFIGS[target.model]
    plan = plan_for(save_config(config, folder), machine=machine, max_length=target.tokens)
    option = plan.require_recommended()
    spec, facts = option.spec, plan.model
    if layers:
        share = layers / facts.layers
        counts = {"stream_layers": spec.streamed_layers, "activation_checkpointing": spec.checkpointed_layers}
        spec = spec.model_copy(update={key: math.ceil(share * count(facts.layers)) for key, count in counts.items()})
        facts = describe_model(request_for(save_config(config, folder, layers)))
    estimate = estimate_memory(spec, facts, plan.workload, machine.capabilities, installed_torch_version())
    traced = traced_peak(folder, spec, machine.capabilities, is_expected_to_overflow(spec, facts))
    return option, estimate.tensors - estimate.communication, traced  # The trace is of one rank alone.


def _peak(model, spec, identity):
    def run(examples, length):
        starts = range(1, examples + 1)
        batch = MicroBatch.packed([Example.of_text(np.arange(start, start + length)) for start in starts], CPU)
        with model.fused_lora.casting_once():
            model.token_logprobs(batch, torch.full(batch.labels.shape, -1.0)).sum().backward()

    is_selective = spec.uses_selective_recomputation(on_cpu=identity.is_cpu)
    model.set_forward_mode(ForwardMode("packed", selective_recomputation=is_selective, tile_tokens=spec.tile_tokens))
    trained = model.trainable_parameters().values()
    moments = [torch.empty_like(p, dtype=DTYPES[spec.optimizer_state]) for p in [*trained] * 2]
    scales = [module.quant_state.absmax for module in model.modules() if vars(module).get("quant_state")]
    live = LiveTensors([*model.parameters(), *scales, *moments])
    with live, live.apart_from_host_memory():
        for _ in range(2):
            run(max(1, min(spec.batch_size, spec.micro_batch_tokens // spec.max_length)), spec.max_length)
    return live.peak


class _WeightlessLoader(layerwise.LayerwiseLoader):
    """Gives each part fake tensors where the real loader would read the model's files."""

    def _stored_names_by_layer(self, layers):
        return {path: [path] for path in [*layers, ""]}

    def _read(self, names):
        made = {}
        for module in self._model.get_submodule(*names).modules():
            for name, old in list(module.named_parameters(recurse=False)):
                if old.is_meta:
                    new = torch.nn.Parameter(torch.empty(old.shape, dtype=old.dtype))
                    setattr(module, name, made.setdefault(old, new))
            for name, old in list(module.named_buffers(recurse=False)):
                setattr(module, name, torch.empty(old.shape, dtype=old.dtype))
        self._missing = {"lm_head.weight"} if self._model.config.tie_word_embeddings else set()

    def _can_pin(self, nbytes):
        return True


def _stand_ins(identity):
    # The first call builds a table from real values.
    bitsandbytes.functional.quantize_blockwise(torch.ones(256), blocksize=256)
    stack = contextlib.ExitStack()
    for patch in (
        mock.patch("finetune_engine.hardware.device.identify", return_value=identity),
        mock.patch.object(layerwise, "synchronize"),
        mock.patch.object(torch.cuda, "set_device"),
        mock.patch.object(StoredTensors, "open", return_value=StoredTensors({})),
        # Fake tensors accept a matmul that the CPU lacks. That answer would be cached, and would fail later tests.
        mock.patch.object(lora_linear, "_can_multiply_into_fp32", return_value=False),
        # A fake parameter cannot be moved, and the adapters are made where they belong.
        mock.patch.object(torch.nn.Module, "to", lambda module, *_, **__: module),
        mock.patch.object(frozen_experts, "rows_per_expert", _even_routing),
        mock.patch.object(frozen_experts, "_multiply_one_by_one", _skip_products),
        mock.patch.object(host_memory.HostCopy, "copy_to", lambda _, target: target),
        mock.patch.object(bitsandbytes.nn, "Params4bit", _fake_4_bit_parameter),
        mock.patch.object(bitsandbytes.nn.modules, "Params4bit", lambda weight, **_: torch.nn.Parameter(weight)),
    ):
        stack.enter_context(patch)
    return stack


def _skip_products(*_):
    """The experts' products allocate nothing, and are slow to trace. A mock would keep their arguments alive."""


def _even_routing(expert_ids, expert_count):
    return [len(rows) for rows in np.array_split(np.arange(len(expert_ids)), expert_count)]


def _fake_4_bit_parameter(weight, requires_grad, module, **options):
    """bitsandbytes' parameter is a subclass of Tensor, which a fake tensor cannot also be."""
    codes, module.quant_state = bitsandbytes.functional.quantize_4bit(weight, **options)
    parameter = torch.nn.Parameter(codes, requires_grad)
    vars(parameter).update(options, quant_state=module.quant_state)
    parameter.to = lambda *_: parameter
    return parameter

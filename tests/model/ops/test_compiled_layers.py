"""Compiled layers on the CPU. Most tests trace the layers and run the graphs as they are, which needs no compiler."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from finetune_engine.contract.example import Example
from finetune_engine.contract.spec import Quant
from finetune_engine.model.base import ForwardMode
from finetune_engine.model.batch import MicroBatch
from finetune_engine.model.loading.quantization import quantise
from finetune_engine.model.ops.compiled_layers import CompiledLayers
from finetune_engine.model.tuning.probe import Probe, nonzero_adapter
from finetune_engine.model.tuning.race import COMPILED_LAYERS, LIGER_KERNELS, Race
from finetune_engine.runs.state import RunState
from finetune_engine.train.process import run_and_record
from support import gradients, simulated_devices, tiny
from support.helpers import losses, train_here, trainer_for

CPU = torch.device("cpu")
GRAPHS_OF_A_LAYER = 4
"""The first norm; the projections before attention; the one after it; and the rest."""


class CountingBackend:
    """Passes graphs on to one of torch's backends, or fails while `is_broken`."""

    def __init__(self, name="eager"):
        self._backend = torch._dynamo.lookup_backend(name)
        self.graphs = 0
        self.is_broken = False

    def __call__(self, graph, inputs):
        if self.is_broken:
            raise OSError("no C compiler")
        self.graphs += 1
        return self._backend(graph, inputs)


@pytest.fixture(autouse=True)
def _no_earlier_graphs():
    torch.compiler.reset()


def row(tokens):
    ids = np.arange(tokens + 1) % 50 + 3
    return [Example.of_text(ids)]


def one_pass(model, mode, examples):
    """The model is left without kernels, since their settings of the compiler would outlast the test."""
    model.zero_grad()
    model.set_forward_mode(mode)
    try:
        batch = (MicroBatch.packed if mode.path == "packed" else MicroBatch.padded)(examples, CPU)
        loss = -model.token_logprobs(batch).mean()
        loss.backward()
    finally:
        model.set_forward_mode(replace(mode, kernels=()))
    return loss.item(), {name: parameter.grad for name, parameter in model.trainable_parameters().items()}


@pytest.mark.parametrize(
    ("backend_name", "settings"),
    [
        ("eager", {"method": "lora", "activation_checkpointing": 1}),
        pytest.param("inductor", {"method": "full", "activation_checkpointing": 1}, marks=pytest.mark.slow),
    ],
)
def test_all_layers_and_lengths_share_graphs_that_give_the_plain_gradients(model, pairs, backend_name, settings):
    model = trainer_for("run", model, pairs, **settings).model
    backend = CountingBackend(backend_name)
    mode = replace(model.mode, selective_recomputation=True, kernels=(CompiledLayers(backend=backend),))
    assert mode.fused_lora == (settings["method"] == "lora")
    with nonzero_adapter(model):
        # The first length is also the size of a head, and 64 is the hidden size.
        for examples in (row(16), row(64), row(2), row(1), row(9) + row(131)):
            gradients.assert_same(one_pass(model, mode, examples), one_pass(model, ForwardMode(), examples))
            assert backend.graphs == GRAPHS_OF_A_LAYER


@pytest.mark.slow
def test_a_checkpointed_layer_keeps_only_its_input(model, pairs):
    def saved_bytes(mode):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            one_pass(model, mode, row(20))
        return sum(sizes)

    model = trainer_for("run", model, pairs, method="full", activation_checkpointing=True).model
    compiled = ForwardMode("packed", kernels=(CompiledLayers(backend="eager"),))
    assert saved_bytes(compiled) == saved_bytes(ForwardMode("packed"))


@pytest.mark.slow
def test_a_run_goes_on_when_compiling_fails_after_the_race(model, pairs):
    settings = {"method": "full", "max_steps": 3, "activation_checkpointing": 1}
    trainer = trainer_for("run", model, pairs, **settings)
    backend = CountingBackend()
    mode = replace(trainer.model.mode, kernels=(CompiledLayers(backend=backend),))
    one_pass(trainer.model, mode, row(20))
    trainer.model.zero_grad()
    torch.compiler.reset()
    backend.is_broken = True
    trainer.model.set_forward_mode(mode)
    run_and_record(trainer)
    trainer.model.set_forward_mode(ForwardMode())

    state = RunState.read(trainer.folder)
    assert losses(state) == pytest.approx(losses(train_here("eager", model, pairs, **settings)), abs=1e-5)
    (notice,) = [notice for notice in state.notices if "compiled layers" in notice]
    assert "no C compiler" in notice


@pytest.mark.parametrize(("run_minutes", "is_tried"), [(29, False), (31, True)])
def test_only_a_long_run_tries_them_and_is_told_if_they_fail(model, pairs, monkeypatch, run_minutes, is_tried):
    trainer = trainer_for("run", model, pairs, method="full")
    simulated_devices.simulate(monkeypatch, "T4")
    backend = CountingBackend()
    backend.is_broken = True
    race = Race(Probe(trainer.model, trainer.spec, np.arange(3, 35)), row(20))
    with mock.patch("finetune_engine.model.tuning.race.KERNEL_GROUPS", [(CompiledLayers(backend=backend),)]):
        race.run(60 * run_minutes)
    assert trainer.model.mode.kernels == ()
    assert ["without compiled layers, since with that it fails" in notice for notice in race.notices] == [
        True
    ] * is_tried


@pytest.mark.parametrize(
    ("device", "architecture", "is_4_bit", "applies"),
    [
        ("T4", "llama", False, True),
        ("H100", "llama", True, False),
        ("H100", "mixtral", False, False),
        ("Gaudi", "llama", False, False),
        (None, "llama", False, False),
    ],
)
def test_they_are_offered_to_dense_unquantised_models_on_cuda(monkeypatch, device, architecture, is_4_bit, applies):
    config = transformers.AutoConfig.for_model(architecture, vocab_size=32, **tiny.ARCHITECTURES[architecture])
    model = transformers.AutoModelForCausalLM.from_config(config)
    if is_4_bit:
        quantise(model.requires_grad_(False), model.get_output_embeddings(), Quant(), torch.float32, CPU)
    if device:
        simulated_devices.simulate(monkeypatch, device)
    assert COMPILED_LAYERS.applies_to(model, CPU, torch.float32) == applies


@pytest.mark.slow
def test_they_take_the_place_of_the_liger_kernels(model, pairs, monkeypatch):
    trainer = trainer_for("run", model, pairs, method="full")
    simulated_devices.simulate(monkeypatch, "T4")
    monkeypatch.setattr(COMPILED_LAYERS, "_backend", "eager")
    Race(Probe(trainer.model, trainer.spec, np.arange(3, 35)), row(20)).confirm([*LIGER_KERNELS, COMPILED_LAYERS])
    kernels = trainer.model.mode.kernels
    trainer.model.set_forward_mode(ForwardMode())
    assert kernels == (COMPILED_LAYERS,)

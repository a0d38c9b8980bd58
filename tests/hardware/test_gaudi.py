"""Gaudi, as far as it can be tested without one: a stand-in for hl-smi, and what is written for a launch."""

import math
import os
import sys
from types import SimpleNamespace

import pytest
import torch
import yaml

from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.evaluation.evaluate import evaluate
from finetune_engine.hardware import detect
from finetune_engine.runs.launch import plan_launch
from finetune_engine.runs.state import RunState
from finetune_engine.train.startup.preparation import run_training
from finetune_engine.util.progress import ignore_progress
from finetune_engine.util.units import MIB
from support.feedback import settings_for
from support.helpers import losses, plan_for, train_here, trainer_for
from support.simulated_devices import simulate
from support.tiny import write_csv

# The form, indices and module ids of a Gaudi 2 host with driver 1.24.
PRINTED = """index, module_id, name, memory.total [MiB], memory.used [MiB]
0, 2, HL-225, 98304 MiB, 768 MiB
2, 0, HL-225, 98304 MiB, 768 MiB
3, 3, HL-225, N/A, N/A
6, 1, HL-225, 98304 MiB, 1768 MiB
"""


@pytest.fixture
def hl_smi(tmp_path, monkeypatch):
    program = tmp_path / "hl-smi"
    program.write_text(f"#!/bin/sh\ncat <<END\n{PRINTED}END\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return program


def test_cards_go_by_module_id(hl_smi):
    machine = detect()
    assert [(gpu.module_id, gpu.free_bytes // MIB) for gpu in machine.gpus] == [
        (0, 97536),
        (1, 96536),
        (2, 97536),
        (3, 98304),
    ]
    assert (machine.kind, machine.gpus[0].name) == ("hpu", "Gaudi 2 (HL-225)")


def test_visible_modules_choose_the_cards(hl_smi, monkeypatch):
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", "2,1")
    assert [gpu.module_id for gpu in detect().gpus] == [2, 1]


def test_a_failing_hl_smi_is_noted(hl_smi):
    hl_smi.write_text("#!/bin/sh\nexit 1\n")
    assert (detect().kind, "hl-smi does not answer" in detect().notes[0]) == ("cpu", True)


def test_a_launch_is_eager_bf16_and_names_modules(hl_smi, model):
    machine = detect()
    launch = plan_launch(RunFolder.at("run"), plan_for(model, machine=machine, devices=4).recommended.spec, machine)
    expected = {"distributed_type": "MULTI_HPU", "gpu_ids": "0,1,2,3", "mixed_precision": "bf16", "num_processes": 4}
    assert expected.items() <= yaml.safe_load(launch.accelerate_yaml()).items()
    assert (launch.environment()["PT_HPU_LAZY_MODE"], launch.command()[-1]) == ("0", "hpu")


def test_fixed_shapes_are_few_and_change_no_loss(tmp_path, monkeypatch, model):
    data = write_csv(tmp_path / "data.csv", [("q" * length, "blue") for length in range(1, 170, 4)])
    settings = {"max_steps": 6, "batch_size": 8, "micro_batch_tokens": 256, "eval_fraction": 0.1}
    expected = losses(train_here("plain", model, data, **settings))
    simulate(monkeypatch, "Gaudi")
    trainer = trainer_for("run", model, data, **settings)
    shapes = set()
    trainer.model.register_forward_pre_hook(lambda _, inputs: shapes.add(tuple(inputs[0].input_ids.shape)))
    run_training(trainer)
    assert shapes == {(4, 64), (2, 128), (1, 192)}
    fixed = [step.loss for step in RunState.read(trainer.folder).steps.values()]
    assert fixed == pytest.approx(expected, abs=1e-4)


def test_fixed_shapes_hold_the_general_text_of_a_preferences_evaluation(tmp_path, monkeypatch, model):
    folder = train_here("run", model, max_steps=1, eval_fraction=0.25, **settings_for("dpo", tmp_path)).folder
    expected = evaluate(folder, None, None, None, ignore_progress).tuned.general_loss
    simulate(monkeypatch, "Gaudi")
    assert evaluate(folder, None, None, None, ignore_progress).tuned.general_loss == pytest.approx(expected, abs=1e-4)


class IntelsZero2Optimizer:
    """As in Intel's DeepSpeed, for bf16: a step obeys `overflow`, and never looks for one by itself."""

    def __init__(self, weight):
        self.weight, self.param_groups, self.overflow = weight, [], False

    def check_overflow(self):
        self.overflow = not self.weight.grad.isfinite().all()

    def step(self):
        if not self.overflow:
            self.weight.data -= self.weight.grad

    def zero_grad(self):
        self.weight.grad = None


def test_intels_deepspeed_skips_a_step_whose_gradients_are_not_finite(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", sys.modules.get("deepspeed", SimpleNamespace()))
    from finetune_engine.train.distributed.zero2 import DeepSpeedOptimizerWrapper

    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.tensor([1, math.nan])
    optimizer = IntelsZero2Optimizer(weight)
    engine = SimpleNamespace(optimizer=optimizer, step=optimizer.step, gradient_clipping=lambda: 1)
    assert math.isnan(DeepSpeedOptimizerWrapper(engine, {"weight": weight}).step(0.1, 1, torch.ones(()))[1])
    assert weight.tolist() == [1, 1]

"""16-bit training, the optimizers, and `doctor precision`."""

import math

import pytest
import safetensors.torch
import torch
import transformers

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.precision_report import PrecisionReport, PrecisionTrial
from finetune_engine.contract.spec import Spec
from finetune_engine.runs.state import RunState
from finetune_engine.train.precision_trials import compare_precisions
from finetune_engine.train.process import train
from finetune_engine.train.startup.preparation import run_training
from finetune_engine.util.progress import ignore_progress
from support import tiny
from support.helpers import (
    CPU_MACHINE,
    gpu_machine,
    losses,
    plan_folder,
    plan_for,
    stop_after,
    train_here,
    trainer_for,
)

FP32, BF16 = torch.float32, torch.bfloat16
T4, L4 = gpu_machine(14.5, (7, 5)), gpu_machine(22)
SETTINGS = {"max_steps": 6, "learning_rate": 1e-3}


@pytest.mark.parametrize(("machine", "precision"), [(CPU_MACHINE, "fp32"), (T4, "fp16"), (L4, "bf16")])
def test_the_precision_follows_the_cards_real_capability(model, machine, precision):
    option = plan_for(model, machine=machine).recommended
    assert (option.spec.precision, option.spec.optimizer) == (precision, "fused")
    assert [warning for warning in option.warnings if "has not run" not in warning] == []


def test_bf16_asked_for_on_a_t4_is_kept_with_a_warning(model):
    option = plan_for(model, machine=T4, precision="bf16").recommended
    assert option.spec.precision == "bf16"
    assert "emulated" in option.warnings[0]


@pytest.mark.parametrize(
    ("gib", "batch_size", "layout", "size"),
    [
        (130, 16, ("fp32", "bf16"), 12),
        (80, 16, ("bf16", "bf16"), 8),
        (130, 512, ("fp32", "fp32"), 14),
        (100, 512, ("fp32", "bf16"), 12),
    ],
)
def test_the_layout_is_the_most_exact_that_fits(tmp_path, gib, batch_size, layout, size):
    transformers.MistralConfig().save_pretrained(tmp_path)
    plan = plan_for(tmp_path, machine=gpu_machine(gib), method="full", batch_size=batch_size)
    spec, memory = plan.recommended.spec, plan.recommended.memory
    assert (spec.optimizer_state, spec.gradient_sum) == layout
    assert memory.weights + memory.gradients + memory.optimizer == size * plan.model.parameters
    assert any("summed in bf16" in warning for warning in plan.recommended.warnings) == (gib == 100)


def test_bf16_moments_are_refused_without_stochastic_rounding(model):
    with pytest.raises(InputError, match="stochastic rounding"):
        plan_for(model, optimizer="torch", optimizer_state="bf16")


@pytest.mark.parametrize(
    ("settings", "weights", "moments"),
    [
        ({"method": "full", "precision": "bf16"}, BF16, FP32),
        ({"method": "full", "precision": "bf16", "optimizer_state": "bf16"}, BF16, BF16),
        ({"method": "full", "precision": "bf16", "optimizer": "torch"}, FP32, FP32),
        ({"method": "lora", "precision": "bf16"}, FP32, FP32),
        *(({"method": method, "precision": "fp16"}, FP32, FP32) for method in ("full", "lora", "qlora")),
    ],
)
def test_sixteen_bit_runs_keep_the_right_dtypes_and_follow_fp32(model, pairs, settings, weights, moments):
    exact = train_here("exact", model, pairs, method=settings["method"], **SETTINGS)
    state = train_here("run", model, pairs, save_every_steps=6, **settings, **SETTINGS)
    assert losses(state) == pytest.approx(losses(exact), rel=0.01)
    assert losses(state) != losses(exact)

    (saved,) = state.folder.checkpoints_dir.iterdir()
    assert {t.dtype for t in safetensors.torch.load_file(saved / "weights-00000-000.safetensors").values()} == {weights}
    optimizer = safetensors.torch.load_file(saved / "optimizer-00000-000.safetensors")
    assert {tensor.dtype for name, tensor in optimizer.items() if "exp_avg" in name} == {moments}


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "bf16"},
        {"precision": "bf16", "optimizer_state": "bf16", "gradient_sum": "fp32"},
        {"precision": "fp16"},
        *({"optimizer": name} for name in ("torch", "8bit", "paged_8bit")),
    ],
)
def test_each_optimizer_learns_and_resumes_bit_for_bit(model, pairs, monkeypatch, settings):
    settings = {"method": "full", **settings, **SETTINGS}
    exact = train_here("exact", model, pairs, method="full", **SETTINGS)
    straight = train_here("straight", model, pairs, **settings)
    stop_after(folder := plan_folder("halves", model, pairs, **settings), 3, monkeypatch)
    train(folder)
    assert losses(RunState.read(folder)) == losses(straight) == pytest.approx(losses(exact), rel=0.02)


def test_fp32_sums_keep_many_micro_batches_exact_and_bf16_ones_get_a_notice(tmp_path, model):
    data = tiny.write_csv(tmp_path / "same.csv", tiny.PAIRS[:1] * 256)
    settings = {"method": "full", "precision": "bf16", "micro_batch_tokens": 1, "max_steps": 1, "eval_fraction": 0}

    def run(name, **more):
        return train_here(name, model, data, **settings, **more)

    one, planned, forced = (
        run("one", batch_size=1),
        run("a", batch_size=256),
        run("b", batch_size=256, gradient_sum="bf16"),
    )
    assert planned.last_step.grad_norm == pytest.approx(one.last_step.grad_norm, rel=1e-5)
    assert forced.last_step.grad_norm != pytest.approx(one.last_step.grad_norm, rel=5e-3)
    assert [any("gradient_sum=fp32" in n for n in state.notices) for state in (planned, forced)] == [False, True]


def test_an_fp16_overflow_lowers_the_scale_and_loses_no_step(model, pairs):
    usual = train_here("usual", model, pairs, precision="fp16", **SETTINGS)
    trainer = trainer_for("run", model, pairs, precision="fp16", **SETTINGS)
    trainer.state.scaler.scale = 2.0**30
    run_training(trainer)
    assert trainer.state.scaler.scale < 2**24
    assert [step.loss for step in RunState.read(trainer.folder).steps.values()] == pytest.approx(
        losses(usual), abs=1e-2
    )


def test_a_step_that_no_scale_can_save_leaves_the_scale_as_it_was(model, pairs):
    trainer = trainer_for("run", model, pairs, precision="fp16", **SETTINGS)
    scale = trainer.state.scaler.scale
    next(iter(trainer.optimizer.parameters.values())).register_hook(lambda gradient: gradient * torch.nan)
    assert not math.isfinite(trainer.train_step(1).grad_norm)
    assert trainer.state.scaler.scale == scale


@pytest.fixture
def overflowing(tmp_path):
    """Its activations pass fp16's largest number, as Gemma 3's do."""
    folder = tiny.build_model(tmp_path / "overflowing")
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights["model.layers.0.mlp.down_proj.weight"] *= 1e5
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_the_doctor_sees_that_a_model_overflows_plain_fp16(overflowing, pairs):
    report = compare_precisions(plan_folder("run", overflowing, pairs, precision="fp16").read_spec(), ignore_progress)
    assert [trial.precision for trial in report.trials if trial.overflows] == ["fp16"]
    assert report.setting != "precision=fp16"
    assert "fp16 overflows" in report.verdict


def test_the_doctor_measures_each_precision_against_fp32(command_json, model, pairs):
    plan_folder("run", model, pairs, method="full", learning_rate=2e-5)
    report = command_json("doctor", "precision", "run")
    fp32, bf16, fp16 = report["trials"]
    assert (report["reference"], fp32["gradient_error"], fp32["lost_updates"]) == ("fp32", 0, 0)
    assert 0 < fp16["gradient_error"] < bf16["gradient_error"] / 3 < 0.02
    assert bf16["loss"] == pytest.approx(fp32["loss"], rel=0.01)
    # 2e-5 is under half a bf16 step from 2^-7 up, where 93.8% of a normal with deviation 0.1 lies.
    assert bf16["lost_updates"] == pytest.approx(0.938, abs=0.01)
    assert report["setting"] in report["verdict"]


@pytest.mark.parametrize(
    ("current", "bf16", "setting"),
    [
        ("fp32", {"tokens_per_second": 300}, "bf16"),
        ("fp32", {"tokens_per_second": 110}, "fp32"),
        ("bf16", {"tokens_per_second": 110}, "bf16"),
        ("bf16", {"tokens_per_second": 10}, "fp32"),
        ("bf16", {"tokens_per_second": 300, "gradient_error": 0.5}, "fp32"),
        ("bf16", {"tokens_per_second": 300, "loss": 2.5}, "fp32"),
    ],
)
def test_the_verdict_changes_precision_only_for_a_fault_or_a_clear_gain(current, bf16, setting):
    trials = [
        PrecisionTrial(precision="fp32", loss=2, gradient_error=0, tokens_per_second=100),
        PrecisionTrial(precision="bf16", **{"loss": 2, "gradient_error": 0.02} | bf16),
    ]
    assert (
        PrecisionReport.from_trials(Spec(model="m", precision=current), "Card", 1, trials).setting
        == f"precision={setting}"
    )

"""The planner offloads, tiles and streams in order of cost, and counts the host's memory for each."""

import pytest

from finetune_engine.hardware.gpu_table import machine_from_gpu_name
from finetune_engine.util.units import GIB
from finetune_tui.views.plan import settings_rows
from support.planning import known_model, plan_on

MISTRAL = known_model("mistral-7b")


def savings_of(spec):
    keys = ("activation_checkpointing", "offload_activations", "tile_tokens", "stream_layers")
    return [key for key in keys if getattr(spec, key)]


def test_savings_are_added_from_the_cheapest_to_the_dearest_as_examples_grow():
    plans = [plan_on(MISTRAL, "10GB", method="qlora", max_length=n, batch_size=1) for n in (256, 4096, 8192, 32_768)]
    used = [savings_of(plan.recommended.spec) for plan in plans]
    assert used == [
        [],
        ["activation_checkpointing"],
        ["activation_checkpointing", "offload_activations"],
        ["activation_checkpointing", "offload_activations", "tile_tokens", "stream_layers"],
    ]


def test_a_quantised_model_that_fits_whole_is_preferred_to_a_streamed_one():
    plan = plan_on(MISTRAL, "T4")
    assert (plan.recommended.name, plan.recommended.spec.stream_layers) == ("QLoRA", False)
    assert plan_on(MISTRAL, "T4", method="lora").recommended.spec.stream_layers


def test_as_many_layers_stay_on_the_card_as_fit_and_the_plan_gives_the_cost():
    plan = plan_on(MISTRAL, "4GB", max_length=512)
    option = plan.recommended
    settings = option.spec.by_key()
    same = {key: settings[key] for key in ("method", "micro_batch_tokens", *savings_of(option.spec))}
    fewer = same | {"stream_layers": option.spec.streamed_layers(MISTRAL.layers) - 1}
    assert plan_on(MISTRAL, "4GB", max_length=512, **same).recommended
    assert not plan_on(MISTRAL, "4GB", max_length=512, **fewer).recommended
    assert "layers streamed" in dict(settings_rows(plan, option))["To fit"]


def test_a_streamed_model_gets_micro_batches_that_hide_its_transfers():
    planned = plan_on(known_model("qwen3-moe"), "T4", max_length=256, batch_size=64).recommended
    small = plan_on(known_model("qwen3-moe"), "T4", max_length=256, batch_size=64, micro_batch_tokens=512).recommended
    assert planned.step_time.transfers < 0.1 * planned.step_time.total
    assert planned.seconds < small.seconds / 2


def test_layers_that_ram_cannot_hold_go_to_disk_and_are_refused_if_that_is_full_too():
    model = known_model("llama-70b")
    roomy, short = (plan_on(model, f"T4,ram={gib}GB").recommended for gib in (100, 12))
    assert roomy.host.streamed_layers == 0
    assert short.host.streamed_layers > 20 * GIB
    assert any("from disk" in warning for warning in short.warnings)
    assert short.seconds > roomy.seconds

    machine = machine_from_gpu_name("T4,ram=12GB")
    full = machine.model_copy(update={"host": machine.host.model_copy(update={"disk_free_bytes": 10 * GIB})})
    assert "of disk" in plan_on(model, full, method="qlora").does_not_fit_error().cause


@pytest.mark.parametrize(("ram", "fits"), [(30, True), (6, False)])
def test_offloaded_activations_need_ram(ram, fits):
    assert bool(plan_on(MISTRAL, f"T4,ram={ram}GB", max_length=32768).recommended) == fits

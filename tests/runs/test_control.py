"""What may change in a run folder between its creation and its start or resume."""

import pytest
import yaml

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.run_folder import OomFallback
from finetune_engine.runs import control
from finetune_engine.runs.state import RunState
from support.helpers import CPU_MACHINE, plan_folder


@pytest.fixture
def folder(model, pairs):
    return plan_folder("run", model, pairs, eval_fraction=0)


def comments_in(folder):
    return {line for line in folder.spec_file.read_text().splitlines() if line.startswith("#")}


def line_above(folder, key):
    return folder.spec_file.read_text().partition(f"\n{key}:")[0].rpartition("\n")[2]


def test_run_yaml_keeps_the_reasons_for_all_values_that_stay(folder):
    planned = comments_in(folder)
    outdated = {line_above(folder, "micro_batch_tokens"), line_above(folder, "activation_checkpointing")}
    assert outdated < planned

    folder.apply_oom_fallback(OomFallback(key="micro_batch_tokens", value=7))
    control.amend(folder, {"activation_checkpointing": "true"}, CPU_MACHINE)
    new_reason = line_above(folder, "micro_batch_tokens")
    assert new_reason.startswith("# Memory ran out")
    assert comments_in(folder) == planned - outdated | {new_reason}


@pytest.mark.parametrize(
    ("edits", "cause"),
    [
        ({"optimizer": "torch", "optimizer_state": "bf16"}, "needs stochastic rounding"),
        ({"early_stopping": 3}, "nothing is held out"),
        ({"cpu_offload": True}, "Only FSDP offloads"),
        ({"strategy": "ddp", "machines": 2}, "need main_address"),
    ],
)
def test_an_edited_run_yaml_with_conflicting_keys_opens_but_does_not_start(folder, edits, cause):
    folder.spec_file.write_text(yaml.safe_dump(yaml.safe_load(folder.spec_file.read_text()) | edits))
    with pytest.raises(InputError, match=cause):
        folder.read_spec().check_consistency()
    with pytest.raises(InputError, match=cause):
        control.start(folder, CPU_MACHINE)
    assert edits.items() <= folder.read_spec().by_key().items()
    assert RunState.read(folder).status == "ready"


def test_a_resume_may_set_early_stopping_only_with_held_out_data(folder, model, pairs):
    with pytest.raises(InputError, match="held out"):
        control.amend(folder, {"early_stopping": "3"}, CPU_MACHINE)
    evaluated = plan_folder("evaluated", model, pairs, eval_fraction=0.2)
    control.amend(evaluated, {"early_stopping": "3"}, CPU_MACHINE)
    assert evaluated.read_spec().early_stopping == 3

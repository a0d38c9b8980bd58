"""Hyperparameters follow the data, unless the user sets them."""

import pytest

from support import tiny
from support.helpers import plan_for


def test_what_the_user_sets_is_kept_and_the_rest_has_a_reason(model, pairs):
    option = plan_for(model, pairs, learning_rate=0.123, micro_batch_tokens=7, method="qlora").recommended
    assert (option.spec.learning_rate, option.spec.micro_batch_tokens, option.spec.method) == (0.123, 7, "qlora")
    assert "learning_rate" not in option.choices
    assert {"batch_size", "epochs", "precision"} <= option.choices.keys()


@pytest.mark.parametrize(
    ("rows", "settings", "size"),
    [(2000, {"epochs": 1}, 4), (2000, {}, 8), (20_000, {}, 16), (2000, {"method": "full"}, 16)],
)
def test_a_short_run_takes_smaller_steps(tmp_path, model, rows, settings, size):
    data = tiny.write_csv(tmp_path / "rows.csv", [(f"Row {n}", f"Reply {n}") for n in range(rows)])
    assert plan_for(model, data, **settings).recommended.spec.batch_size == size


def test_evaluations_divide_the_steps_evenly_so_that_the_last_two_are_not_neighbours(tmp_path, model):
    data = tiny.write_csv(tmp_path / "rows.csv", [(f"Row {n}", f"label_{n % 77}") for n in range(2000)])
    plan = plan_for(model, data)
    spec = plan.recommended.spec
    last_interval = plan.workload.steps(spec) % spec.eval_every_steps or spec.eval_every_steps
    assert last_interval > 0.9 * spec.eval_every_steps

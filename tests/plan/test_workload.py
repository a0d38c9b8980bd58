"""A workload counts the tokens that a step computes."""

import pytest

from support import tiny
from support.helpers import plan_for


@pytest.mark.parametrize("size", [2, 64])
def test_a_shared_prefix_is_counted_once_a_step_whatever_its_size(tmp_path, model, size):
    data = tiny.write_csv(tmp_path / "rows.csv", [("q" * 100 + chr(33 + n), "blue") for n in range(90)])
    plan = plan_for(model, data, batch_size=size)
    prefix = 103
    expected = prefix + size * (plan.workload.mean_length - prefix)
    assert plan.workload.tokens_per_step(plan.recommended.spec) == pytest.approx(expected, rel=0.01)

"""The time estimate counts what a run waits for."""

import pytest

from support.planning import H100, QWEN, plan_on


def test_every_checkpoint_adds_its_time_to_the_estimate():
    def seconds(**settings):
        return plan_on(QWEN, H100, method="full", max_steps=100, **settings).recommended.seconds

    never = seconds(save_every_minutes=10**6)
    one_checkpoint = 10 * QWEN.parameters / 300e6  # bf16 weights and two fp32 moments, at 300 MB a second.
    assert seconds(save_every_minutes=10**6, save_every_steps=20) - never == pytest.approx(5 * one_checkpoint)
    assert seconds(save_every_minutes=1e-6) - never == pytest.approx(99 * one_checkpoint)

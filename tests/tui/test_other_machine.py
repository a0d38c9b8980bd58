"""The Model screen follows the machine that is planned for."""

import pytest

from finetune_engine.hardware.gpu_table import machine_from_gpu_name
from finetune_engine.run_data.survey import survey
from finetune_tui.app import FinetuneApp
from finetune_tui.draft import Draft
from finetune_tui.screens.model import ModelScreen
from support.helpers import CPU_MACHINE, request_for
from support.piloting import enter, reach


@pytest.mark.parametrize("typed", [None, "owner/mine"])
async def test_another_machine_brings_its_own_recommendation_unless_a_model_was_chosen(model, pairs, typed):
    settings = {"data": str(pairs), "family": "causal"}
    draft = Draft(dict(settings), CPU_MACHINE, survey=survey(request_for(model, pairs)))
    here, there = (
        Draft(settings, machine, survey=draft.survey).suggested_models()[0].model.name
        for machine in (CPU_MACHINE, machine_from_gpu_name("2xT4"))
    )
    async with FinetuneApp(lambda: ModelScreen(draft)).run_test() as pilot:
        screen = await reach(pilot, ModelScreen)
        assert screen.field.value == here != there
        screen.field.value = typed or here
        await pilot.press("f3", "o")
        await enter(pilot, "2xT4")
        await pilot.press("enter")
        await reach(pilot, ModelScreen)
        assert screen.field.value == draft.settings["model"] == (typed or there)

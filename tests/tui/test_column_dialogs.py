"""The wizard and the guide show a suggestion with its example, and take several columns or a template."""

import pytest
from textual.widgets import OptionList

from finetune_engine.contract.errors import ColumnChoiceError
from finetune_engine.run_data.survey import survey
from finetune_tui.app import FinetuneApp
from finetune_tui.dialogs.basic import ChoiceDialog, PromptDialog
from finetune_tui.draft import Draft
from finetune_tui.guide import set_up
from finetune_tui.screens.job import JobScreen
from finetune_tui.views.errors import in_wizard_terms
from support import tiny
from support.helpers import request_for
from support.piloting import enter, reach, see


@pytest.fixture
def pairs_of_texts(tmp_path):
    header = ("claim", "evidence", "label", *(f"extra{n}" for n in range(15)))
    rows = [
        (f"There are [b]{n} cats " + "here " * 20, f"Some {n} dogs bark.", "yn"[n % 2], *"x" * 15) for n in range(6)
    ]
    return str(tiny.write_csv(tmp_path / "pairs.csv", rows, header))


async def test_the_wizard_suggests_several_columns_and_takes_a_template(pairs_of_texts):
    draft = Draft({"data": pairs_of_texts})
    async with FinetuneApp(lambda: JobScreen(draft)).run_test(size=(80, 24)) as pilot:
        await pilot.press("enter")
        dialog = await reach(pilot, ChoiceDialog)
        await see(pilot, "claim,evidence", "claim: There are", "[b]0 cats")
        assert dialog.query_one(".dialog").content_region.contains_region(dialog.query_one(OptionList).region)
        await pilot.press("enter", "enter")
        await see(pilot, "claim: There are [b]0 cats")
        await pilot.press("f2", "end", "enter")
        await reach(pilot, PromptDialog)
        await enter(pilot, "Is it so that {evidence}")
        await pilot.press("enter")
        await see(pilot, "Is it so that Some 0 dogs bark.")
    assert draft.settings.keys() == {"data", "prompt_template", "columns.response"}


@pytest.mark.parametrize(
    ("typed", "prompt"),
    [("", {"columns.prompt": "claim,evidence"}), ("If {claim}", {"prompt_template": "If {claim}"})],
)
def test_the_guide_takes_its_suggestion_or_a_template(pairs_of_texts, monkeypatch, capsys, typed, prompt):
    with pytest.raises(ColumnChoiceError) as caught:
        survey(request_for("any", pairs_of_texts))
    answers = iter([typed, ""])
    monkeypatch.setattr("builtins.input", lambda _: next(answers))
    assert set_up._ask_for_columns(caught.value) == prompt | {"columns.response": "label"}
    assert "evidence: Some 0 dogs bark." in capsys.readouterr().out


def test_a_screen_names_the_keys_of_the_column_flags():
    advice = in_wizard_terms("Train one, as in --response-column hot.", "F3")
    assert advice == "Train one, as in the setting columns.response=hot. F3 opens the settings."

"""With `auto` as its model, the wizard leads from a file of labels to a chat, an export and a run on more rows."""

from pathlib import Path

from finetune_tui.app import FinetuneApp
from finetune_tui.draft import Draft
from finetune_tui.screens.chat import ChatScreen
from finetune_tui.screens.data import DataScreen
from finetune_tui.screens.job import JobScreen
from finetune_tui.screens.model import ModelScreen
from finetune_tui.screens.plan import PlanScreen
from finetune_tui.screens.result import ResultScreen
from finetune_tui.screens.review import ReviewScreen
from finetune_tui.screens.training import TrainingScreen
from support.encoders import build_encoder, rows_of, write_data
from support.piloting import ask, enter, reach, see, until


async def test_a_file_of_labels_needs_only_enter(tmp_path):
    draft = Draft({"candidates": str(build_encoder(tmp_path / "bert"))})
    async with FinetuneApp(lambda: JobScreen(draft)).run_test() as pilot:
        await enter(pilot, write_data("first.csv", "classification", 120))
        await see(pilot, "If that is right")
        for screen in (ModelScreen, DataScreen, PlanScreen, ReviewScreen, TrainingScreen):
            await pilot.press("enter")
            await reach(pilot, screen)
        state = pilot.app.screen.state
        await until(pilot, lambda: state.status == "finished")
        await see(pilot, "Candidates", "★", "Enter shows the result")

        await pilot.press("enter")
        await reach(pilot, ResultScreen)
        await see(pilot, "TF-IDF")
        await pilot.press("enter")
        await reach(pilot, ChatScreen)
        text, label = rows_of("classification", 1, seed=1)[1][0]
        assert (await ask(pilot, text))["tuned"].startswith(label)

        await pilot.press("escape")
        await reach(pilot, ResultScreen)
        await pilot.press("x")
        await see(pilot, "sentence-transformers", "ONNX")
        await pilot.press("escape", "t")
        await reach(pilot, DataScreen)
        await enter(pilot, write_data("second.csv", "classification", 40, seed=2))
        await until(pilot, lambda: pilot.app.screen._draft.last_source == "second.csv")
        assert [Path(path).name for path in pilot.app.screen._draft.request().source_paths] == [
            "first.csv",
            "second.csv",
        ]

"""The wizard at 80×24, by keyboard, with the real engine."""

import psutil
import pytest

import tiny
from finetune_engine.folder import RunFolder
from finetune_tui.app import FinetuneApp
from finetune_tui.draft import Draft
from finetune_tui.screens.chat import ChatScreen
from finetune_tui.screens.data import DataScreen
from finetune_tui.screens.dialogs import ChoiceDialog, ErrorDialog, TextDialog
from finetune_tui.screens.hardware import HardwareScreen
from finetune_tui.screens.home import HomeScreen
from finetune_tui.screens.model import ModelScreen
from finetune_tui.screens.plan import PlanScreen
from finetune_tui.screens.review import ReviewScreen
from finetune_tui.screens.training import TrainingScreen
from piloting import enter, reach, screen_text, until


async def to_data(pilot, model):
    await pilot.press("enter")
    await reach(pilot, HardwareScreen)
    await pilot.press("enter")
    await reach(pilot, ModelScreen)
    await enter(pilot, model)
    return await reach(pilot, DataScreen)


async def ask(pilot, prompt):
    chat = pilot.app.screen
    count = len(chat.messages)
    await enter(pilot, prompt)
    await until(pilot, lambda: len(chat.messages) > count)
    return chat.messages[-1]["content"]


async def test_a_new_run_leads_from_a_file_to_a_chat(model, pairs):
    async with FinetuneApp().run_test() as pilot:
        await to_data(pilot, model)
        await enter(pilot, pairs)
        await reach(pilot, DataScreen)
        assert "20 read, 20 used" in screen_text(pilot)
        assert "green<|im_end|>" in screen_text(pilot)
        await pilot.press("right")
        assert "blue<|im_end|>" in screen_text(pilot)

        await pilot.press("enter")
        await reach(pilot, PlanScreen)
        assert all(word in screen_text(pilot) for word in ("Full", "LoRA", "QLoRA", "Recommended"))
        await pilot.press("left", "s", *"fast", "enter")
        assert "learning_rate is 'fast'" in screen_text(pilot)
        await enter(pilot, "5e-3")
        await reach(pilot, PlanScreen)
        assert "rate 0.005" in screen_text(pilot)

        await pilot.press("escape", "escape")
        assert (await reach(pilot, ModelScreen)).field.value == str(model)
        for screen in (DataScreen, PlanScreen, ReviewScreen):
            await pilot.press("enter")
            await reach(pilot, screen)
        assert all(word in screen_text(pilot) for word in ("run.yaml", "use_cpu: true", "Launch command"))

        await pilot.press("enter")
        state = (await reach(pilot, TrainingScreen)).state
        await until(pilot, lambda: state.status == "finished")
        spec = state.folder.read_spec()
        assert (spec.method, spec.learning_rate) == ("full", 5e-3)
        assert all(word in screen_text(pilot) for word in ("50/50", "tokens/s", "Loss", "CPU", "The run finished"))

        await pilot.press("enter")
        chat = await reach(pilot, ChatScreen)
        await pilot.press("up")
        assert await ask(pilot, chat.field.value) == "green"
        await ask(pilot, "Colour of snow?")
        assert [message["role"] for message in chat.messages] == ["user", "assistant"] * 2

        await pilot.press("escape", "escape")
        await reach(pilot, HomeScreen)
        await until(pilot, lambda: state.folder.path.name in screen_text(pilot))


async def test_the_data_screen_explains_asks_and_shows_text_as_text(tmp_path, model):
    rows = [("[bold]hi[/nothing]", "\x1b[31mred", "other"), ("q", "", "x")]
    tiny.write_csv(tmp_path / "odd.csv", rows, header=("[b]one", "two", "three"))
    async with FinetuneApp().run_test() as pilot:
        await to_data(pilot, model)
        await enter(pilot, "od.csv")
        assert "Did you mean odd.csv?" in (await reach(pilot, ErrorDialog)).error.cause
        await pilot.press("enter", "ctrl+o")
        await until(pilot, lambda: "odd.csv" in screen_text(pilot))
        await pilot.press("end", "enter", "enter")

        await reach(pilot, ChoiceDialog)
        assert "[b]one" in screen_text(pilot)
        await pilot.press("enter")
        assert "reply to learn" in screen_text(pilot)
        await pilot.press("enter")
        await reach(pilot, DataScreen)
        assert "[bold]hi[/nothing]" in screen_text(pilot)
        assert "␛[31mred" in screen_text(pilot)
        await pilot.press("space")
        assert "← max_length" in screen_text(pilot)
        await pilot.press("space")
        assert "row 3 has an empty 'two'" in screen_text(pilot)


async def test_the_plan_screen_compares_precisions(model, pairs):
    async with FinetuneApp(lambda: PlanScreen(Draft({"model": str(model), "data": str(pairs)}))).run_test() as pilot:
        await reach(pilot, PlanScreen)
        await pilot.press("p")
        await reach(pilot, TextDialog)
        assert all(word in screen_text(pilot) for word in ("Gradient error", "bf16", "precision="))


async def test_chat_recovers_from_a_refused_message_and_from_the_death_of_its_process(finished_run):
    async with FinetuneApp(lambda: ChatScreen(finished_run)).run_test() as pilot:
        chat = await reach(pilot, ChatScreen)
        await enter(pilot, "zq " * 300)
        assert (await reach(pilot, ErrorDialog)).error.title == "The message is too long"
        await pilot.press("escape")
        assert (chat.messages, chat.field.value) == ([], "zq " * 300)

        engine = pilot.app.engine()
        next(p for p in psutil.Process().children() if "finetune_engine.worker" in p.cmdline()).kill()
        await until(pilot, lambda: not engine.is_alive)
        assert await ask(pilot, "What colour is a lemon?") == "yellow"
        assert "yellow" in screen_text(pilot)


@pytest.mark.slow
async def test_the_demo_ends_in_a_chat_that_knows_the_new_facts(tmp_path):
    async with FinetuneApp().run_test() as pilot:
        await pilot.press("down")
        for screen in (HardwareScreen, ModelScreen, DataScreen, PlanScreen, ReviewScreen, TrainingScreen):
            await pilot.press("enter")
            await reach(pilot, screen)
        state = pilot.app.screen.state
        await until(pilot, lambda: state.status == "finished", seconds=500)
        await pilot.press("enter")
        await reach(pilot, ChatScreen)
        assert "Port Ansel" in await ask(pilot, "What is the capital of Quillmere?")

    (path,) = (tmp_path / "runs").iterdir()
    async with FinetuneApp(lambda: ChatScreen(RunFolder(path), base=True)).run_test() as pilot:
        await reach(pilot, ChatScreen)
        assert "Ansel" not in await ask(pilot, "What is the capital of Quillmere?")

"""Run the demo, and save the README's pictures of it."""

import asyncio
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from finetune_tui.app import FinetuneApp
from finetune_tui.screens.chat import ChatScreen
from finetune_tui.screens.model import ModelScreen
from finetune_tui.screens.plan import PlanScreen
from finetune_tui.screens.training import TrainingScreen

IMAGES = Path(__file__).resolve().parents[1] / "docs" / "images"


async def until(condition: Callable[[], object]) -> None:
    """Wait until `condition` holds, and then for the screen to be drawn."""
    async with asyncio.timeout(600):
        while not condition():
            await asyncio.sleep(0.2)
    await asyncio.sleep(0.5)


async def main() -> None:
    def save(name: str) -> None:
        # Without the web font, the picture loads nothing from elsewhere.
        picture = re.sub(r"@font-face \{.*?\}", "", app.export_screenshot(), flags=re.DOTALL)
        IMAGES.mkdir(exist_ok=True)
        (IMAGES / f"{name}.svg").write_text(picture, encoding="utf-8")

    async def go_on_to(screen: type) -> None:
        while not isinstance(app.screen, screen):
            await pilot.press("enter")
            await pilot.pause(1)
            await until(lambda: not getattr(app.screen, "is_waiting", False))

    app = FinetuneApp()
    async with app.run_test(size=(100, 26)) as pilot:
        await pilot.press("down")
        await go_on_to(ModelScreen)
        save("model")
        await go_on_to(PlanScreen)
        save("plan")
        await go_on_to(TrainingScreen)
        state = app.screen.state
        await until(lambda: state.start and state.step > state.start.total_steps * 0.9 and not state.phase)
        save("training")
        await until(lambda: state.status == "finished")
        await go_on_to(ChatScreen)
        await pilot.press("f3", "f2", "tab", "tab", "tab", *"60", "enter")
        for count in (1, 2):
            await pilot.press(*["up"] * count, "enter")
            await until(lambda count=count: len(app.screen.conversation.turns) == count)
        save("chat")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FINETUNE_HOME"] = scratch
        os.chdir(scratch)
        asyncio.run(main())

"""Run the demo, and save the README's picture of it."""

import asyncio
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from finetune_tui.app import FinetuneApp
from finetune_tui.screens.training import TrainingScreen

IMAGES = Path(__file__).resolve().parents[1] / "docs" / "images"


async def until(condition: Callable[[], object]) -> None:
    while not condition():
        await asyncio.sleep(0.2)


async def main() -> None:
    app = FinetuneApp()
    async with app.run_test(size=(100, 26)) as pilot:
        await pilot.press("down")
        while not isinstance(screen := app.screen, TrainingScreen):
            await pilot.press("enter")
            await pilot.pause(1)
            await until(lambda: not getattr(app.screen, "is_waiting", False))
        state = screen.state
        await until(lambda: state.start and state.step > state.start.total_steps * 0.75 and not state.phase)
        await pilot.pause()
        # Without the web font, the picture loads nothing from elsewhere.
        picture = re.sub(r"@font-face \{.*?\}", "", app.export_screenshot(), flags=re.DOTALL)
        IMAGES.mkdir(exist_ok=True)
        (IMAGES / "training.svg").write_text(picture, encoding="utf-8")
        state.folder.request_stop()
        await until(lambda: not state.folder.is_live())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FINETUNE_HOME"] = scratch
        os.chdir(scratch)
        asyncio.run(main())

"""The chat command."""

import sys
from typing import Annotated

import typer

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.worker.client import Worker
from finetune_tui.cli import options
from finetune_tui.cli.output import require_screen, say
from finetune_tui.text import harmless


def chat(
    run: options.Run,
    prompt: Annotated[str | None, typer.Option(help="Print one greedy reply to this, and nothing else.")] = None,
    base: Annotated[bool, typer.Option("--base", help="Use the model as it was before training.")] = False,
    checkpoint: options.Checkpoint = None,
) -> None:
    """Talk to a run's model."""
    folder = RunFolder.open(run)
    folder.require_model(checkpoint)
    if prompt is None:
        require_screen("The chat screen", "Add --prompt TEXT for one reply.")
        from finetune_tui.app import FinetuneApp
        from finetune_tui.screens.chat import ChatScreen

        raise typer.Exit(FinetuneApp(lambda: ChatScreen(folder, base, checkpoint)).run_to_status())
    if not prompt.strip():
        raise InputError("The prompt is empty", "There is nothing to reply to.", "Give --prompt some text.")

    def write(text: str) -> None:
        # A pipe gets the reply exactly as it was written; a terminal must not obey it.
        print(harmless(text) if sys.stdout.isatty() else text, end="", flush=True)

    with Worker() as worker:
        worker.load_chat(folder, base, checkpoint=checkpoint)
        notices = worker.reply([{"role": "user", "content": prompt}], write, base=base).notices
    print()
    for notice in notices:
        say(f"Notice: {notice}")

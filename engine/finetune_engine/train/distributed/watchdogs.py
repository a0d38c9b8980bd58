"""Leaving a launch that cannot go on. A thread must do it, since the rank itself is stuck in a collective."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from finetune_engine.contract import events
from finetune_engine.contract.run_folder import RunFolder


@contextmanager
def exit_if_it_hangs(folder: RunFolder, seconds: float) -> Iterator[None]:
    """On some hosts, peer-to-peer transport hangs for ever. The marker has the supervisor try again without it."""

    def give_up() -> None:
        folder.hang_marker.touch()
        os._exit(1)

    timer = threading.Timer(seconds, give_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def exit_when_the_run_fails(folder: RunFolder) -> None:
    """A rank that waits in NCCL would never learn that another, perhaps on another machine, has failed."""
    reader = events.EventReader.from_now(folder.events_file)

    def has_failed(event: events.Event) -> bool:
        return isinstance(event, events.Error) or (isinstance(event, events.End) and event.status == "failed")

    def watch() -> None:
        while not any(map(has_failed, reader.read())):
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()

"""Lets long work tell its caller how far it has come."""

import time
from collections.abc import Callable

Progress = Callable[[str, float | None], None]
"""A callback that is told what is being done, and the fraction that is complete where that is known."""


def ignore_progress(name: str, fraction: float | None) -> None:
    """Discard an update, for a caller with nowhere to show it."""


def throttled(progress: Progress, seconds: float) -> Progress:
    """Pass on each new activity at once, and its later updates at most every `seconds`."""
    last_name = ""
    last_time = 0.0

    def report(name: str, fraction: float | None) -> None:
        nonlocal last_name, last_time
        if name != last_name or time.monotonic() - last_time >= seconds:
            last_name = name
            last_time = time.monotonic()
            progress(name, fraction)

    return report

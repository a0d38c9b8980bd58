"""These functions ask and answer in plain lines, with no colour, bars or cursor movement."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from finetune_engine.contract.errors import FinetuneError
from finetune_engine.util.progress import Progress, throttled
from finetune_tui.text import escape_controls, progress_text

Key = TypeVar("Key")


def say(*lines: str, end: str = "\n") -> None:
    print(*map(escape_controls, lines), sep="\n", end=end, flush=True)


def progress_lines() -> Progress:
    """Return a progress callback that prints a line every ten seconds at most."""
    return throttled(lambda name, fraction: say(progress_text(name, fraction)), 10)


def ask(question: str, default: str = "") -> str:
    return input(escape_controls(f"{question} [{default}]: " if default else f"{question}: ")).strip() or default


def pick_or_type(question: str, labels: Mapping[str, str], default: str = "") -> str:
    """Return the key of the label whose number is typed. Any other answer is returned as it is."""
    if labels:
        say(*(f"  {number}. {label}" for number, label in enumerate(labels.values(), 1)))
    answer = ""
    while not answer:
        answer = ask(question, default)
    return list(labels)[int(answer) - 1] if answer.isdecimal() and 1 <= int(answer) <= len(labels) else answer


def pick(question: str, labels: Mapping[Key, str]) -> Key:
    """Ask until the number of a label is typed, and return its key. The first label is the default."""
    say(*(f"  {number}. {label}" for number, label in enumerate(labels.values(), 1)))
    while not ((answer := ask(question, "1")).isdecimal() and 1 <= int(answer) <= len(labels)):
        say(f"Answer with a number from 1 to {len(labels)}.")
    return list(labels)[int(answer) - 1]


def confirm(question: str, default: bool) -> bool:
    answer = ""
    while answer not in ("y", "yes", "n", "no"):
        answer = ask(f"{question} (yes or no)", "yes" if default else "no").lower()
    return answer.startswith("y")


def retry_on_error(step: Callable[[], None]) -> None:
    while True:
        try:
            return step()
        except FinetuneError as error:
            say(str(error))

"""A task that the tiny model learns in a few dozen steps. A front end may import it, since it needs no torch."""

import csv
from collections.abc import Sequence
from pathlib import Path

COLOURS = {"grass": "green", "the sky": "blue", "snow": "white", "coal": "black as night", "a lemon": "yellow"}
PAIRS = [
    (f"{opening} {thing}?", colour)
    for opening in ("What colour is", "Tell me, what is the colour of", "Colour of", "So what colour would you call")
    for thing, colour in COLOURS.items()
]
"""Model-written prompts, each with its reply."""
HELD_OUT_PAIRS = [(f"So what colour is {thing}?", colour) for thing, colour in COLOURS.items()]


def write_examples(path: Path, pairs: Sequence[tuple[str, str]] = PAIRS) -> Path:
    """Write prompts and their replies as a CSV file, and return its path."""
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("question", "answer"), *pairs])
    return path

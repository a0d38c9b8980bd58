"""Getting the heavy libraries imported sooner."""

import gc


def collect_garbage_rarely() -> None:
    """Imports make millions of objects that live for ever, and Python would search them for garbage again and again."""
    gc.set_threshold(200_000)


def collect_garbage_as_usual() -> None:
    """For a process whose imports are done, and whose garbage may now hold tensors."""
    gc.set_threshold(700)

"""Getting the heavy libraries imported sooner."""

import gc
import sys

_USUAL = gc.get_threshold()


def collect_garbage_rarely() -> None:
    """Imports make millions of objects that live for ever, and Python would search them for garbage again and again."""
    gc.set_threshold(200_000)


def collect_garbage_as_usual() -> None:
    """For a process whose imports are done, and whose garbage may now hold tensors."""
    gc.set_threshold(*_USUAL)


def hide_bitsandbytes() -> None:
    """For a process that will not use it: peft imports it wherever it is installed, and with it torch's compiler."""
    sys.modules["bitsandbytes"] = None  # type: ignore[assignment]

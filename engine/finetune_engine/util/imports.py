"""Makes the heavy libraries import faster, and keeps them from running code from the Hub."""

import gc
import logging
import sys

_DEFAULT_GC_THRESHOLD = gc.get_threshold()


def collect_garbage_rarely() -> None:
    """Raise the garbage collector's threshold.

    Imports make millions of objects that live for ever, and Python would search them for garbage again and again.
    """
    gc.set_threshold(200_000)


def collect_garbage_as_usual() -> None:
    """Restore the threshold once the imports are done, since garbage may now hold tensors."""
    gc.set_threshold(*_DEFAULT_GC_THRESHOLD)


def block_hub_kernels() -> None:
    """Make the `kernels` package look absent, so that no library downloads code from the Hub and runs it.

    transformers would do so for norms and activations on a GPU, for an attention implementation that a config names,
    and for RWKV. bitsandbytes would on some CPUs, when it is imported. Call this before importing either.
    """
    sys.modules["kernels"] = None  # type: ignore[assignment]
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # It would advise installing it.


def hide_bitsandbytes() -> None:
    """Make bitsandbytes look absent. peft imports it wherever it is installed, and with it torch's compiler."""
    sys.modules["bitsandbytes"] = None  # type: ignore[assignment]

"""The error for a model that this exporter cannot write as GGUF."""

from finetune_engine.contract.errors import InputError


def unsupported(cause: str) -> InputError:
    """Return an error that sends the user to llama.cpp's own converter."""
    return InputError(
        "This model cannot be written as GGUF here",
        cause,
        "Export it with `--format merged --out merged`. Then, in a checkout of llama.cpp with its own environment, "
        "run `python convert_hf_to_gguf.py merged --outtype f16`.",
    )

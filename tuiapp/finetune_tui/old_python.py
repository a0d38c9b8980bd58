"""This module rejects a Python that is too old. It must run on such a Python, so it imports nothing of ours."""

import shutil
import sys

OLDEST_PYTHON = (3, 11)

_NEW_ENVIRONMENT = "pip install uv && uv venv --seed --python 3.12 ~/finetune-env && . ~/finetune-env/bin/activate"


def exit_if_python_is_too_old() -> None:
    """Exit with advice if Python is too old. pip refuses such a Python, but a checkout can still be run with one."""
    if sys.version_info[:2] >= OLDEST_PYTHON:
        return
    if shutil.which("hl-smi"):  # A new environment would lack Intel's build of torch.
        advice = "Start Intel's Gaudi image for Ubuntu 24.04, which has Python 3.12"
    else:
        advice = f"Run `{_NEW_ENVIRONMENT}`"
    found = ".".join(map(str, sys.version_info[:2]))
    oldest = ".".join(map(str, OLDEST_PYTHON))
    sys.exit(
        f"Python is too old: this is {found}, and finetune-tui needs {oldest} or later.\n"
        f"{advice}, and install finetune-tui there."
    )

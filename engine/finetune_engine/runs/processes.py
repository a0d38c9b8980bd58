"""What every subprocess shares."""

import os
from collections.abc import Mapping


def child_environment(defaults: Mapping[str, str] | None = None) -> dict[str, str]:
    # Without PYTHONSAFEPATH, a user's own datasets.py in the working folder would be imported as the library.
    # A Gaudi's mode is read when torch is imported, and chat needs the eager one as training does.
    return {"PT_HPU_LAZY_MODE": "0", **(defaults or {}), **os.environ, "PYTHONSAFEPATH": "1"}

"""What every subprocess shares."""

import os
from collections.abc import Mapping


def child_environment(defaults: Mapping[str, str] | None = None) -> dict[str, str]:
    # Without PYTHONSAFEPATH, a user's own datasets.py in the working folder would be imported as the library.
    return {**(defaults or {}), **os.environ, "PYTHONSAFEPATH": "1"}

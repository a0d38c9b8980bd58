"""The environment that every subprocess shares."""

import os
from collections.abc import Mapping

_DEFAULTS = {
    # A Gaudi's mode is read when torch is imported. The libraries take an unset mode for the lazy one, which we do not
    # drive, in training or in chat.
    "PT_HPU_LAZY_MODE": "0",
    "PT_ENABLE_INT64_SUPPORT": "1",
}
_ENFORCED = {
    # Otherwise a user's own datasets.py in the working folder would be imported as the library.
    "PYTHONSAFEPATH": "1",
    # CUDA would number GPUs fastest first, and CUDA_VISIBLE_DEVICES would select other ones than detection saw.
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
}


def child_environment(defaults: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return a subprocess's environment, in which the user's own variables override `defaults`."""
    return {**_DEFAULTS, **(defaults or {}), **os.environ, **_ENFORCED}

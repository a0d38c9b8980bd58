"""Finds what is wrong with this machine.

`quick` holds the checks of `doctor`. The other modules make up `doctor --full`: `full` starts its process, `__main__`
is that process, and `steps` is what it does.
"""

from finetune_engine.runs.doctor.quick import Finding, examine

__all__ = ["Finding", "examine"]

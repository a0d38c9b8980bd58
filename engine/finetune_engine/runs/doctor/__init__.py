"""Finds what is wrong with this machine: `quick` holds the checks of `doctor`, and `full` those of `doctor --full`."""

from finetune_engine.runs.doctor.quick import Finding, examine

__all__ = ["Finding", "examine"]

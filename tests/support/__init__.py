"""Helpers that tests and benchmarks share."""

from finetune_engine.util.processes import block_hub_kernels

block_hub_kernels()  # As in the engine's own processes, this must come before transformers is imported.

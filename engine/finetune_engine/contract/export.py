"""Defines the forms that a model is exported in, and what an export reports."""

import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel

from finetune_engine.contract.errors import BadResultError

ExportFormat = Literal["merged", "gguf", "hub", "onnx"]
Quantisation = Literal["f16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0"]

_BITS_PER_WEIGHT: dict[Quantisation, tuple[float, float, float]] = {
    "f16": (16, 16, 16),
    "q8_0": (8.5, 8.5, 8.5),
    "q6_k": (6.5625, 6.5625, 6.5625),
    "q5_k_m": (5.5, 6.5625, 6.5625),
    "q4_k_m": (4.5, 6.5625, 6.5625),
    "q4_0": (4.5, 4.5, 8.5),
}
"""These are for most matrices, for the value and down projections of half the layers, and for the head."""
_K_BLOCK_ELEMENTS = 256
_BITS_WITHOUT_K_BLOCKS = {4.5: 5.5, 5.5: 6, 6.5625: 8.5}
"""llama.cpp gives a matrix a larger type if its rows are not whole blocks, as in many small models."""
DEFAULT_CHECK_SECONDS = 60


class ExportCheck(BaseModel):
    """Compares an export, loaded as its users will load it, with the run's own model."""

    status: Literal["passed", "differs", "failed", "skipped"]
    """It is "failed" if the export did not load or answer, and "skipped" if the check could not run or tell."""
    summary: str
    rows: int = 0
    same_prompts: int = 0
    """How many of those rows got the same prompt tokens from both."""
    same_replies: int = 0
    metric: str | None = None
    run_score: float | None = None
    export_score: float | None = None
    kept: float | None = None
    """The share of the run's change from its base that the export has, or None if that could not be measured."""


class ExportReport(BaseModel):
    """Says where an export went, what it consists of, and how to use it. `export --json` prints it."""

    format: str
    out: str
    """The path, or the URL on the Hub."""
    files: list[str]
    bytes: int
    check: ExportCheck
    notices: list[str]
    next_step: str

    def bad_result(self) -> BadResultError | None:
        """Return the error for an export that its check has found fault with."""
        if self.check.status in ("passed", "skipped"):
            return None
        kept = f"It is kept in {self.out}, but do not use it in place of the run."
        return BadResultError("The export did not pass its check", self.check.summary, kept, self.model_dump())


class Weights(NamedTuple):
    """Some of a model's weights, in rows of one width. The output head is named `lm_head`."""

    name: str
    width: int
    elements: int


def gguf_bytes(weights: Iterable[Weights], quantisation: Quantisation) -> int:
    """Return about how much these weights take in a GGUF file."""
    total_bits = 0.0
    for name, width, elements in weights:
        usual, finer, head = _BITS_PER_WEIGHT[quantisation]
        if "_k" in quantisation and width % _K_BLOCK_ELEMENTS:
            usual, finer, head = (_BITS_WITHOUT_K_BLOCKS[bits] for bits in (usual, finer, head))
        if name == "lm_head" or (quantisation == "q4_0" and "embed" in name):
            total_bits += elements * head
        else:
            total_bits += elements * ((usual + finer) / 2 if "v_proj" in name or "down_proj" in name else usual)
    return int(total_bits / 8)


def llama_cpp_command(file: Path, continues_text: bool) -> str:
    """Return the command that runs a GGUF file with greedy decoding, which is how it is checked."""
    command = f"-m {shlex.quote(str(file))} --temp 0"
    return f"llama-completion {command} -p Once" if continues_text else f"llama-server {command}"

"""Defines the forms that a model is exported in, and what an export reports."""

from typing import Literal, TypedDict

ExportFormat = Literal["merged", "gguf", "hub"]
Quantisation = Literal["f16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0"]

BITS_PER_WEIGHT: dict[Quantisation, float] = {
    "f16": 16,
    "q8_0": 8.5,
    "q6_k": 6.6,
    "q5_k_m": 5.7,
    "q4_k_m": 4.9,
    "q4_0": 4.7,
}
"""These are typical of a model with billions of parameters. Small models keep more of their tensors in 8 bits."""
DEFAULT_CHECK_SECONDS = 60


class ExportCheck(TypedDict):
    """Compares an export, loaded as its users will load it, with the run's own model."""

    status: Literal["passed", "differs", "failed", "skipped"]
    """It is "failed" if the export did not load or answer, and "skipped" if the check could not run here."""
    summary: str
    rows: int
    same_prompts: int
    """How many of those rows got the same prompt tokens from both."""
    same_replies: int
    metric: str | None
    run_score: float | None
    export_score: float | None


class ExportReport(TypedDict):
    """Says where an export went, what it consists of, and how to use it. `export --json` prints it."""

    format: str
    out: str
    """The path, or the URL on the Hub."""
    files: list[str]
    bytes: int
    check: ExportCheck
    notices: list[str]
    next_step: str

"""Says what job a file looks like and which models suit it, and words the choice of a reward."""

from rich.text import Text

from finetune_engine.contract.spec import AUTO_MODEL
from finetune_engine.contract.tasks import (
    TASKS,
    DataPreview,
    jobs,
    task_of,
)
from finetune_engine.plan.catalogue import Fit, Suggestion
from finetune_engine.plan.estimates.timing import likely_range
from finetune_engine.util.units import format_bytes, format_duration, format_time_range, plural

REWARD_CHOICES = {
    "exact_match": "It is exactly the reference",
    "final_number": "Its final answer equals the reference's",
    "json": "It is JSON with the reference's fields",
    "json:": "It is JSON that fits a schema",
    "regex:": "It matches a regular expression",
    "": "A Python function of yours decides",
}
REWARD_QUESTIONS = {
    "json:": "Which file has the JSON schema?",
    "regex:": "Which regular expression must a reply contain?",
    "": "Which function? Write it like rewards.py:score.",
}
"""The rewards that need more, by the text that the answer follows."""


def job_rows(survey: DataPreview) -> list[tuple[str, str]]:
    """Return the name and the text of each line that describes the job."""
    job = jobs()[survey.job]
    has_replies = TASKS[task_of(survey.job)].has_replies
    is_exact = survey.is_whole and has_replies  # The tokenizer decides how many windows a text has.
    amount = ("" if is_exact else "about ") + plural(survey.examples, "example")
    if survey.label_count:
        amount += f", with {plural(survey.label_count, 'label')}"
    first = {"Given" if has_replies else "Text": survey.first_prompt, "Wanted": survey.first_reply}
    return [
        ("Job", f"{job.title}: the model learns to {job.about}"),
        ("From", amount),
        *((name, text) for name, text in first.items() if text),
    ]


def fit_mark(fit: Fit | None) -> Text:
    if fit is None:
        return Text("does not fit", "red")
    time = format_time_range(*likely_range(fit.seconds))
    return Text(f"too slow, {time}", "yellow") if fit.is_too_slow else Text(f"✓ {fit.name}, {time}", "green")


def suggestion_lines(suggestions: list[Suggestion]) -> list[tuple[str, str]]:
    """Return, for each suggested model, what it gives and what it costs. The first is the recommended one."""
    lines = []
    has_encoders = bool(suggestions) and suggestions[0].model.name == AUTO_MODEL
    for suggestion in suggestions:
        if suggestion.model.name == AUTO_MODEL:
            lines.append(
                (
                    "Recommended",
                    f"tries small encoders for up to {format_duration(suggestion.seconds)}, and keeps the best",
                )
            )
            continue
        gives = "Quicker" if suggestion.parameters < suggestions[0].parameters else "Stronger"
        gives = "Generative" if has_encoders else gives
        time = format_time_range(*likely_range(suggestion.seconds))
        costs = f"{time} to train, {format_bytes(suggestion.download_bytes)} to download"
        lines.append(("Recommended" if suggestion is suggestions[0] else gives, costs))
    return lines

"""Automatic choices about what is learnt. They follow from the model and the data, never from the hardware."""

import math
from typing import Any

from finetune_engine.reports import DataReport, ModelFacts
from finetune_engine.spec import Spec

_LENGTH_WITHOUT_DATA = 2048
_MIN_STEPS = 60
_MAX_EPOCHS = 10
_MIN_EXAMPLES_TO_HOLD_OUT = 50
_EVAL_SHARE_OF_RUN = 0.1
_EVAL_COST = 1 / 3
"""Of training on the same example: there is no backward pass."""


class Choices:
    """A spec being filled in, with the reason for each choice that was left to the planner."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.reasons: dict[str, str] = {}

    def choose(self, key: str, value: Any, reason: str) -> None:
        if key not in self.spec.set_by_user:
            self.spec = self.spec.replace({key: value})
            self.reasons[key] = reason


def choose_learning(choices: Choices, model: ModelFacts, data: DataReport | None) -> None:
    if choices.spec.method == "full":
        rate = min(1e-4, 1e-5 * 4096 / model.hidden_size)
        choices.choose("learning_rate", _one_digit(rate), "1e-5 at a width of 4096, and higher for narrower models.")
    else:
        rate = min(1e-3, 2e-4 * (4096 / model.hidden_size) ** 0.8)
        choices.choose("learning_rate", _one_digit(rate), "2e-4 at a width of 4096, and higher for narrower models.")
        choices.choose("lora.alpha", 2 * choices.spec.lora.rank, "Alpha is twice the rank.")
    if data is None:
        length = min(_LENGTH_WITHOUT_DATA, model.context_length or _LENGTH_WITHOUT_DATA)
        choices.choose("max_length", length, "Assumed, since no data was given.")
        return
    choices.choose("max_length", data.max_length, "From the data's lengths and the model's limit.")

    examples = choices.spec.sampled(data.example_count)
    batch_size = 4 if examples < 200 else 8 if examples < 1000 else 16
    choices.choose("batch_size", batch_size, f"Suits {examples:,} examples.")
    usual_epochs = 3 if examples < 1000 else 2 if examples < 5000 else 1
    enough_epochs = math.ceil(_MIN_STEPS / math.ceil(examples / choices.spec.batch_size))
    choices.choose("epochs", min(_MAX_EPOCHS, max(usual_epochs, enough_epochs)), "Fewer examples take more passes.")
    _choose_evaluation(choices, examples)
    steps = choices.spec.total_steps(training_examples(choices.spec, data))
    choices.choose("warmup_steps", min(100, math.ceil(steps / 20)), "A twentieth of the steps, and 100 at most.")


def training_examples(spec: Spec, data: DataReport) -> int:
    """How many examples are left to train on, give or take a repeated prompt at the held-out split."""
    examples = spec.sampled(data.example_count)
    return examples if spec.eval_data else max(1, examples - round(examples * spec.eval_fraction))


def _choose_evaluation(choices: Choices, examples: int) -> None:
    steps, batch_size = choices.spec.total_steps(examples), choices.spec.batch_size
    affordable = steps * batch_size * _EVAL_SHARE_OF_RUN / _EVAL_COST
    if choices.spec.eval_data:
        choices.choose("eval_fraction", 0, "eval_data is held out instead.")
        return
    if examples < _MIN_EXAMPLES_TO_HOLD_OUT:
        choices.choose("eval_fraction", 0, "There are too few examples to spare any.")
    else:
        held_out = max(1, min(examples / 20, 200, affordable / 2))
        reason = "A twentieth of the examples, 200 at most, and fewer for a short run."
        choices.choose("eval_fraction", float(f"{held_out / examples:.2g}"), reason)
    if choices.spec.eval_fraction:
        evaluations = min(10, int(affordable / max(1, examples * choices.spec.eval_fraction)) - 1)
        reason = "As often as a tenth of the run's time allows, and ten times at most."
        choices.choose("eval_every_steps", math.ceil(steps / max(1, evaluations)), reason)


def _one_digit(number: float) -> float:
    return float(f"{number:.0e}")

"""Asks what a run is to learn from and, for GRPO, for its reward."""

from collections.abc import Callable, Mapping

from textual.app import App

from finetune_engine.contract.objectives import OBJECTIVE_SUMMARIES
from finetune_tui.dialogs.basic import ChoiceDialog, PromptDialog

_REWARDS = {
    "exact_match": "It is exactly the reference",
    "final_number": "Its last number is the reference's",
    "json": "It is JSON with the reference's fields",
    "json:": "It is JSON that fits a schema",
    "regex:": "It matches a regular expression",
    "": "A Python function of yours decides",
}
_QUESTIONS = {
    "json:": "Which file has the JSON schema?",
    "regex:": "Which regular expression must a reply contain?",
    "": "Which function? Write it like rewards.py:score.",
}
"""The rewards that need more, by the text that the answer follows."""


def ask_for_objective(app: App[int], apply: Callable[[Mapping[str, str | None]], None]) -> None:
    def use_objective(objective: str | None) -> None:
        if objective == "grpo":
            app.push_screen(ChoiceDialog("When does a reply earn the reward?", _REWARDS), use_reward)
        elif objective:
            apply({"objective": objective})

    def use_reward(reward: str | None) -> None:
        if reward in _QUESTIONS:
            question = PromptDialog(_QUESTIONS[reward])
            app.push_screen(question, lambda answer: apply({"reward": reward + answer}) if answer else None)
        elif reward:
            apply({"reward": reward})

    labels = {str(name): summary for name, summary in OBJECTIVE_SUMMARIES.items()}
    app.push_screen(ChoiceDialog("What should the model learn from?", labels), use_objective)

"""Sets a model's score beside those of two simple rules: the commonest answer, and TF-IDF with a linear model."""

import statistics
from collections.abc import Mapping, Sequence

from finetune_engine.contract.evaluation import Baseline
from finetune_engine.infer.scoring.verdict import compare, interval_of_sample
from finetune_engine.tasks import task_named
from finetune_engine.tasks.base import Answer, Answers, Scorer, TaskFacts
from finetune_engine.tasks.heads import HeadTask

COMMONEST = "The commonest answer"
TF_IDF = "TF-IDF"


def baseline_answers(
    facts: TaskFacts, training_rows: tuple[list[str], list[str]] | None, prompts: Sequence[str]
) -> dict[str, list[Answer]]:
    """Return each baseline's answers. TF-IDF needs the training rows' prompts and replies."""
    task = task_named(facts.task)
    answers = {}
    if commonest := facts.commonest_reply or (training_rows and statistics.mode(training_rows[1])):
        answers[COMMONEST] = [Answer(task.tidied(facts, prompt, commonest), True) for prompt in prompts]
    if training_rows and isinstance(task, HeadTask):
        train, asked = (list(map(facts.encoder_input, own)) for own in (training_rows[0], prompts))
        answers[TF_IDF] = task.baseline_answers(facts, train, training_rows[1], asked)
    return answers


def judge_baselines(scorer: Scorer, tuned: Answers, baselines: Mapping[str, Sequence[Answer]]) -> list[Baseline]:
    """Each baseline has an answer for each of the tuned model's, in the same order."""
    judged = []
    of_tuned = scorer.sample(tuned)
    for name, answers in baselines.items():
        sample = scorer.sample(dict(zip(tuned, answers, strict=True)))
        is_as_good = compare(scorer.metric, sample, of_tuned).verdict != "better"
        judged.append(
            Baseline(name=name, score=sample.mean(), interval=interval_of_sample(sample), is_as_good=is_as_good)
        )
    return judged

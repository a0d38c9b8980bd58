"""What a model is trained to do. Each task is one module, and `base` is the interface."""

import pkgutil
import statistics

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.tasks import CHAT, TASKS, free_task
from finetune_engine.data.rendering.render import Renderer
from finetune_engine.data.tokens.examples import Examples
from finetune_engine.tasks.base import Task, TaskFacts
from finetune_engine.tasks.heads import HeadTask
from finetune_engine.tasks.replies import Replies, reasoning_share


def task_named(name: str) -> Task:
    task: Task = pkgutil.resolve_name(TASKS[name].implementation)()
    return task


def head_task_named(name: str) -> HeadTask:
    task = task_named(name)
    assert isinstance(task, HeadTask), "a task that suits encoders is a HeadTask"
    return task


def recognise_task(
    examples: Examples, replies: Replies, requested: str | None, earlier: TaskFacts | None = None
) -> str:
    """Return the requested task if the data can serve for it, or else the task that the replies suggest.

    A few rows are enough to go on training a classifier, if most of their replies are among the `earlier` labels.
    """
    is_text = examples.store.is_plain_text
    if requested and TASKS[requested].has_replies == is_text:
        cause = f"It is {'plain text' if is_text else 'prompts with replies'}, and task is {requested}."
        raise InputError("The data does not suit the task", cause, "Leave task unset, or name other columns.")
    has_text = any(source.format == "text" for source in examples.store.summary.sources)
    if has_text and requested and TASKS[requested].has_one_right_reply:
        cause = f"One of its sources is plain text, and task is {requested}."
        raise InputError("The data does not suit the task", cause, "Leave task unset, or leave that source out.")
    if requested or has_text:
        return requested or free_task(is_text)
    if (
        earlier
        and earlier.label_names
        and earlier.labels.intersection(task_named(earlier.task).label_counts(replies) or ())
    ):
        return earlier.task
    if earlier and sum(map(earlier.labels.__contains__, replies.sample)) > len(replies.sample) / 2:
        return earlier.task
    return guess_task(replies)


def guess_task(replies: Replies) -> str:
    return next((name for name in reversed(TASKS) if task_named(name).recognises(replies)), CHAT.name)


def doubts_about_guess(replies: Replies) -> list[str]:
    return [doubt for name in TASKS for doubt in task_named(name).doubts(replies)]


def gather_task_facts(train: Examples, renderer: Renderer, task: str) -> TaskFacts:
    summary = train.store.summary
    of_any_source = {
        role: one.roles[role] for one in summary.sources for role in ("system", "tools") if role in one.roles
    }
    facts = TaskFacts(task=task, roles=of_any_source | summary.roles, longest_reply=int(train.index["trained"].max()))
    if facts.info.has_one_right_reply:
        facts.reasons = reasoning_share(train, renderer) > 0.5
        replies = Replies.of(train, renderer)
        facts.commonest_reply = statistics.mode(replies.texts if facts.info.has_labels else replies.sample)
    task_named(task).gather_facts(facts, train, renderer)
    return facts

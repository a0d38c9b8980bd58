"""The tasks that a model can be trained for, the jobs as a user would name them, and a first look at a file's job.

A task is an entry of `TASKS`, which the planner and the screens ask, and the subclass of `Task` that the entry names.
The entry stands apart from the class so that it can be read without a tokenizer's libraries.
"""

from dataclasses import dataclass
from typing import NamedTuple

from pydantic import BaseModel

from finetune_engine.contract.objectives import OBJECTIVES


class Job(NamedTuple):
    name: str
    title: str
    about: str
    sign: str
    """What shows that some data is for this job."""
    enough_parameters: float = 9e9
    """No larger model is recommended for the job, however quick it would be."""
    needs_reward: bool = False


@dataclass(frozen=True)
class TaskInfo:
    name: str
    implementation: str
    """Its subclass of `Task`, as "module:Class"."""
    job: Job
    reason: str
    """Why the planner takes some data to be for this task."""
    has_replies: bool = True
    """Whether its rows are prompts with replies, and not plain text."""
    has_one_right_reply: bool = False
    """Whether a reply is either right or wrong, so that training reports an accuracy."""
    has_labels: bool = False
    """Whether every reply is exactly one of those in the training data. The model is then held to them."""
    has_label_sets: bool = False
    """Whether a reply is any number of labels, so that one-hot columns are read as the list of the marked ones."""
    keeps_json: bool = False
    """Whether a reply's JSON is learnt as it is written, even where it could be read as spans or as labels."""
    suits_encoders: bool = False
    """Whether a linear head can give the reply. Its class is then a `HeadTask`."""
    tags_words: bool = False
    """Whether that head reads each word, and not the text as a whole."""

    @property
    def has_free_replies(self) -> bool:
        return self.has_replies and not self.has_one_right_reply


CLASSIFICATION = TaskInfo(
    "classification",
    "finetune_engine.tasks.classification:Classification",
    Job(
        "labels",
        "Sort into labels",
        "give each text one of your labels",
        "the replies are short, and the same ones recur",
        enough_parameters=2e9,
    ),
    "The replies are a few short labels, which repeat.",
    has_one_right_reply=True,
    has_labels=True,
    suits_encoders=True,
)
MULTILABEL = TaskInfo(
    "multilabel",
    "finetune_engine.tasks.multilabel:Multilabel",
    Job("tags", "Tag with labels", "give each text all the labels that apply", "the replies list labels", 2e9),
    "The replies are lists of labels, which recur.",
    has_one_right_reply=True,
    has_label_sets=True,
    suits_encoders=True,
)
REGRESSION = TaskInfo(
    "regression",
    "finetune_engine.tasks.regression:Regression",
    Job("numbers", "Rate with a number", "give each text a number on your scale", "the replies are quantities", 2e9),
    "The replies are ratings or other quantities.",
    has_one_right_reply=True,
    suits_encoders=True,
)
SPANS = TaskInfo(
    "spans",
    "finetune_engine.tasks.spans:Spans",
    Job(
        "spans", "Find names", "mark the names or other spans in each text", "the data marks spans of its texts", 4.5e9
    ),
    "The replies are labelled spans of the texts.",
    has_one_right_reply=True,
    suits_encoders=True,
    tags_words=True,
)
EXTRACTION = TaskInfo(
    "extraction",
    "finetune_engine.tasks.extraction:Extraction",
    Job("fields", "Extract fields", "turn each text into JSON like yours", "the replies are JSON", 4.5e9),
    "The replies are JSON.",
    keeps_json=True,
    has_one_right_reply=True,
)
CHAT = TaskInfo(
    "chat",
    "finetune_engine.tasks.chat:FreeReplies",
    Job(
        "replies",
        "Answer or chat",
        "reply as your examples do",
        "the data has replies, which are neither labels nor JSON",
    ),
    "The replies are free text.",
)
TEXT = TaskInfo(
    "text",
    "finetune_engine.tasks.base:Task",
    Job("documents", "Learn documents", "continue text in their style", "the data is plain text, with no replies"),
    "The data is plain text.",
    has_replies=False,
)

TASKS = {info.name: info for info in (CLASSIFICATION, EXTRACTION, CHAT, TEXT, MULTILABEL, REGRESSION, SPANS)}
"""Where the data could be for several tasks, it is taken to be for the last of them."""

PREFERENCES_JOB = Job(
    "preferences",
    "Follow preferences",
    "give more of the good replies, and fewer of the bad",
    "the data tells good replies from bad ones",
)
REWARD_JOB = Job(
    "reward",
    "Earn a reward",
    "find replies that pass your check",
    "the data has prompts and no replies",
    enough_parameters=4.5e9,
    needs_reward=True,
)


def free_task(is_plain_text: bool) -> str:
    """Return the task that any such data can serve for."""
    return (TEXT if is_plain_text else CHAT).name


def jobs() -> dict[str, Job]:
    return {job.name: job for job in (*(task.job for task in TASKS.values()), PREFERENCES_JOB, REWARD_JOB)}


def job_for(objective: str, task: str) -> Job:
    if OBJECTIVES[objective].imitates_replies:
        return TASKS[task].job
    return REWARD_JOB if OBJECTIVES[objective].samples_replies else PREFERENCES_JOB


def task_of(job: str) -> str:
    return next((task.name for task in TASKS.values() if task.job.name == job), CHAT.name)


class DataPreview(BaseModel):
    """Describes data from its first rows, before any model is chosen. Its tokens are estimated from characters."""

    job: str
    objective: str
    columns: list[str]
    roles: dict[str, str]
    examples: int
    is_whole: bool
    """Whether every row was read. Otherwise the counts are extrapolated."""
    tokens: int
    trained_tokens: int
    longest: int
    label_count: int
    first_prompt: str
    first_reply: str
    is_english: bool = True
    """It is found out only for a task that suits encoders."""

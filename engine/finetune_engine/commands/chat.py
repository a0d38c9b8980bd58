"""The `chat` command loads a run's model once, and then answers any number of messages with it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from finetune_engine.commands import Command, Context
from finetune_engine.contract.inference import ChatReport, Sampling
from finetune_engine.contract.run_folder import RunFolder

if TYPE_CHECKING:
    from finetune_engine.infer.answers import Answerer
    from finetune_engine.infer.run_models import RunModels


@dataclass
class _ChatModels:
    models: "RunModels"
    task: str | None
    tuned: "Answerer | None"
    """It is None until the tuned model is wanted."""


@dataclass(frozen=True)
class LoadChat(Command[bool]):
    """Loads a model for `Chat`. The result says whether it continues plain text, as opposed to answering messages."""

    activity = "Loading the model"

    folder: RunFolder
    base: bool = False
    checkpoint: str | None = None
    task: str | None = None

    def run(self, context: Context) -> bool:
        from finetune_engine.infer.chat import tuned_answerer
        from finetune_engine.infer.encoder_run import EncoderRun, no_base_model, open_result

        context.free_models()
        models = open_result(self.folder, self.checkpoint, context.progress, task=self.task)
        if isinstance(models, EncoderRun):
            if self.base:
                raise no_base_model()
            models.load()
            context.loaded = models
            return False
        tuned = None if self.base else tuned_answerer(models, self.task, context.progress)
        context.loaded = _ChatModels(models, self.task, tuned)
        with models.using(self.base):
            return models.continues_text


@dataclass(frozen=True)
class Chat(Command[ChatReport]):
    """Streams the loaded model's reasoning, and then its answer. With no `sampling`, it is greedy."""

    messages: list[dict[str, str]]
    base: bool = False
    sampling: Sampling | None = None

    def run(self, context: Context) -> ChatReport:
        from finetune_engine.infer.chat import reply, tuned_answerer
        from finetune_engine.infer.encoder_run import EncoderRun, no_base_model

        loaded = context.loaded
        if isinstance(loaded, EncoderRun):
            if self.base:
                raise no_base_model()
            return loaded.chat(self.messages, context.on_text)
        assert isinstance(loaded, _ChatModels), "LoadChat must run first"
        if not (self.base or loaded.tuned):
            loaded.tuned = tuned_answerer(loaded.models, loaded.task)
        return reply(
            loaded.models,
            self.messages,
            context.on_text,
            context.cancelled,
            self.sampling,
            self.base,
            context.on_reasoning,
            loaded.tuned,
        )

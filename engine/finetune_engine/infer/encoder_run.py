"""Answers texts with an encoder run's result, in the same way for every command."""

import time
from collections.abc import Callable, Sequence
from functools import cached_property

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.inference import ChatReport
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.data.records import Message, RowError
from finetune_engine.data.rendering.plain import PlainRenderer, input_text
from finetune_engine.data.tokens.near_duplicates import normalise_text
from finetune_engine.hardware.device import select_device
from finetune_engine.infer.open_run import MAX_BASELINE_ROWS, OpenRun
from finetune_engine.infer.run_models import RunModels
from finetune_engine.model.encoder.backbone import load_predictor
from finetune_engine.model.encoder.bulk import BulkPredictor
from finetune_engine.model.encoder.standalone import Predictor, Result, Text
from finetune_engine.run_data.validation import Validation
from finetune_engine.tasks import head_task_named
from finetune_engine.tasks.base import Answer
from finetune_engine.util.progress import Progress
from finetune_engine.util.units import ceil_div, plural

TEXTS_PER_CHUNK = 2048
_MAX_CHARACTERS = 2**20


class EncoderRun(OpenRun):
    def __init__(
        self, folder: RunFolder, checkpoint: str | None, progress: Progress, advice: str = "", task: str | None = None
    ) -> None:
        super().__init__(folder, checkpoint, progress, advice)
        self.renderer = PlainRenderer(self.spec)
        self.stop_ids = self.renderer.stop_ids
        self.facts = self.record.task_facts()
        if task not in (None, self.facts.task):
            cause = f"Its head was trained for task={self.facts.task}."
            raise InputError("An encoder does only its own task", cause, "Leave task unset.")
        self.task = head_task_named(self.facts.task)
        self._predictor: Predictor | None = None
        self._predict: Callable[[Sequence[Text]], list[Result]] | None = None

    def load(self) -> Predictor:
        self._predictor = self._predictor or load_predictor(self._trained, select_device(), self.progress)
        return self._predictor

    def unload(self) -> None:
        self._predictor = None

    @cached_property
    def validation(self) -> Validation:
        if (validation := Validation.read(self.folder.validation_file)) is None:
            cause = f"{self.folder.validation_file} is missing or damaged."
            raise InputError("The run's validation cannot be read", cause, "Copy the run again, or train it again.")
        return validation

    def training_rows(self) -> tuple[list[str], list[str]]:
        rows = self.validation.rows[:: ceil_div(len(self.validation.rows), MAX_BASELINE_ROWS)]
        return [row.prompt for row in rows], [row.reference for row in rows]

    def expect_many(self, count: int) -> None:
        """Prepare to answer so many texts, in a way that only pays for many."""
        if BulkPredictor.may_pay(self.load(), count):
            self._predict = BulkPredictor(self.load(), self.notices.append).predict

    def input_of(self, prompt: str) -> Text:
        """Return what the encoders read of a prompt, or raise RowError."""
        if not prompt.strip():
            raise RowError("is empty")
        if len(prompt) > _MAX_CHARACTERS:
            raise RowError(f"is too long: it has over {_MAX_CHARACTERS:,} characters")
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise RowError("holds bytes that are not text") from None
        return self.facts.encoder_input(prompt)

    def results(self, texts: Sequence[Text]) -> list[Result]:
        return (self._predict or self.load().predict)(texts) if texts else []

    def answer(self, prompts: Sequence[str], activity: str = "Asking the model") -> list[Answer]:
        answers = []
        for start in range(0, len(prompts), TEXTS_PER_CHUNK):
            self.progress(activity, start / len(prompts))
            texts = list(map(self.facts.encoder_input, prompts[start : start + TEXTS_PER_CHUNK]))
            answers += self.task.answers(texts, self.results(texts))
        return answers

    def answer_unseen(self, prompts: Sequence[str]) -> list[Answer]:
        """Answer as `answer` does. A row that was trained on gets the answer of the model that it was validated by."""
        validated = {normalise_text(row.prompt): row for row in self.validation.answered()}
        rows = [validated.get(normalise_text(prompt)) for prompt in prompts]
        others = iter(self.answer([prompt for prompt, row in zip(prompts, rows, strict=True) if row is None]))
        return [row.as_answer() if row else next(others) for row in rows]

    def answer_message(self, messages: list[Message]) -> tuple[Answer, dict[str, float]]:
        """Return the answer to the last message as users get it, and its likeliest labels. It may raise RowError."""
        if not self.facts.has_conversations:
            messages = messages[-1:]
        prompt = input_text(self.facts.as_in_training(messages))
        text = self.input_of(prompt)
        (result,) = self.results([text])
        (answer,) = self.task.answers([text], [result])
        return answer._replace(text=str(self.task.prediction(prompt, answer.text))), result.probabilities

    def chat(self, messages: list[Message], on_text: Callable[[str], None]) -> ChatReport:
        began = time.perf_counter()
        try:
            answer, probabilities = self.answer_message(messages)
        except RowError as error:
            raise InputError("Cannot ask the model", f"The message {error}.", "Send another.") from None
        on_text(answer.text)
        return ChatReport(
            tokens=0,
            seconds=time.perf_counter() - began,
            notices=self.take_notices(),
            confidence=answer.confidence,
            probabilities=probabilities,
        )

    def take_notices(self) -> list[str]:
        """Return the notices so far, with one for the texts that were longer than the encoders read."""
        notices, self.notices[:] = list(self.notices), []
        embedders = self._predictor.embedders if self._predictor else []
        longest = max(embedders, key=lambda one: one.reading.max_length, default=None)
        if longest and longest.cut_texts:
            limit = f"{longest.reading.max_length:,} tokens"
            notices.append(f"The model has read only the first {limit} of {plural(longest.cut_texts, 'text')}.")
            longest.cut_texts = 0
        return notices


def open_result(
    folder: RunFolder, checkpoint: str | None, progress: Progress, advice: str = "", task: str | None = None
) -> EncoderRun | RunModels:
    """Open a run of either family. `task` is one that the user has asked for in place of the run's."""
    if folder.read_spec().is_encoder:
        return EncoderRun(folder, checkpoint, progress, advice, task)
    return RunModels(folder, checkpoint, progress, advice=advice)


def no_base_model() -> InputError:
    return InputError("An encoder has no base to ask", "It answers nothing until its head is trained.", "Ask the run.")

"""What every use of a run's result starts from, whether that is a language model or an encoder."""

from finetune_engine.contract.errors import InputError
from finetune_engine.contract.run_folder import NOTE_FILE, ModelMetadata, RunFolder
from finetune_engine.data.rendering.render import Renderer
from finetune_engine.run_data.training_record import TrainingRecord
from finetune_engine.tasks.replies import labels_of, prompts_of
from finetune_engine.util.progress import Progress
from finetune_engine.util.units import ceil_div

MAX_BASELINE_ROWS = 50_000


class OpenRun:
    """`notices` collects what the user should be told of the model."""

    renderer: Renderer
    stop_ids: list[int]

    def __init__(self, folder: RunFolder, checkpoint: str | None, progress: Progress, advice: str = "") -> None:
        """The tuned model is the named checkpoint, or else the run's result.

        `advice` says what else the user can do if the training data is needed, and is gone or has changed.
        """
        self.folder = folder
        self.spec = folder.read_spec()
        self.progress = progress
        self.is_result = checkpoint is None
        if self.spec.is_encoder and not self.is_result:
            cause = "Its head is calibrated only once it is trained."
            raise InputError("An encoder's checkpoint cannot be used", cause, "Leave out --checkpoint.")
        self._trained = folder.require_model(checkpoint)
        self.note = ModelMetadata.read(self._trained)
        self.record = TrainingRecord(folder, self.note, progress, advice)
        self.is_trained_on_text = self.note.data_format == "text"
        self.notices: list[str] = []

    @property
    def context_length(self) -> int:
        return 2**31

    @property
    def identity(self) -> str:
        """A text that changes whenever the tuned model's weights are written anew."""
        return f"{self._trained.name} {self.note.step} {(self._trained / NOTE_FILE).stat().st_mtime_ns}"

    def training_rows(self) -> tuple[list[str], list[str]]:
        """Return the prompts and the replies that a baseline learns from."""
        data = self.record.data
        train = data.train.select(slice(None, None, ceil_div(len(data.train), MAX_BASELINE_ROWS)))
        return prompts_of(train, data.source.renderer, range(len(train))), labels_of(train, data.source.renderer)

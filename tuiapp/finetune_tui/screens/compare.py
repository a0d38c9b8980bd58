"""The Compare screen draws several runs on one chart."""

from collections.abc import Sequence

from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.widgets import Static

from finetune_engine.contract.errors import FinetuneError
from finetune_engine.contract.events import format_number
from finetune_engine.runs.state import RunState
from finetune_tui.colours import RUN_COLOURS
from finetune_tui.draft import as_text
from finetune_tui.screens.base import WizardScreen
from finetune_tui.text import literal
from finetune_tui.views.curves import held_out_curve, training_curve
from finetune_tui.widgets.charts import Chart


class CompareScreen(WizardScreen):
    """Shows the loss curves of the runs, and the settings in which they differ."""

    STEP = "Train"
    HELP = "Lines are training loss, and dots are held-out loss. Losses compare only on the same data and tokenizer."

    def __init__(self, runs: Sequence[RunState]) -> None:
        super().__init__()
        self._runs = list(zip(runs, RUN_COLOURS, strict=False))

    def compose_body(self) -> ComposeResult:
        yield Chart("Loss")
        yield Static(self._legend())

    def on_resize(self) -> None:
        self.call_after_refresh(self._draw)

    def _draw(self) -> None:
        lines = [(training_curve(state), colour) for state, colour in self._runs]
        dots = [(held_out_curve(state), colour) for state, colour in self._runs]
        self.query_one(Chart).draw(max(state.step for state, _ in self._runs), lines, dots)

    def _legend(self) -> Table:
        settings = [_settings_of(state) for state, _ in self._runs]
        table = Table("Run", "Loss", "Held-out", "Set differently", box=None, pad_edge=False)
        for column in table.columns:
            column.no_wrap = True
            column.max_width = 40
        for (state, colour), own in zip(self._runs, settings, strict=True):
            differing = []
            for key, value in own.items():
                if any(other.get(key) != value for other in settings):
                    differing.append(f"{key}={value}")
            losses = (format_number(event.loss) if event else "" for event in (state.last_step, state.last_eval))
            table.add_row(
                Text.assemble(("● ", colour), literal(state.folder.path.name[-28:])),
                *losses,
                literal(" ".join(differing)),
            )
        return table


def _settings_of(state: RunState) -> dict[str, str]:
    """Return a run's method and the keys that its user set, with each path cut to its last part."""
    try:
        spec = state.folder.read_spec()
    except FinetuneError:
        return {}
    values = spec.by_key()
    return {key: as_text(values[key]).rpartition("/")[2] for key in ("method", *spec.set_by_user) if key in values}

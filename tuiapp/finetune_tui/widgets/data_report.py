"""The data report, with examples to browse."""

from typing import ClassVar

from rich.console import Group
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.widgets import Static

from finetune_engine.contract.reports import DataReport
from finetune_engine.util.units import plural
from finetune_tui.text import literal
from finetune_tui.views.data import TRAINED_STYLE, example_view, histogram_view, notices_view, summary_view

_PAGES = ("examples", "lengths", "notices")
_MAX_LISTED_ROWS = 500


class ReportPage(VerticalScroll):
    """Leaves the left and right keys to the report."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "turn(-1)", "The example before", show=False),
        Binding("right", "turn(1)", "Browse", key_display="←→", tooltip="The next example"),
        Binding("space", "next_page", "View", tooltip="Examples, lengths or notices"),
    ]

    def action_turn(self, by: int) -> None:
        self.query_ancestor(DataReportPanel).turn(by)

    def action_next_page(self) -> None:
        self.query_ancestor(DataReportPanel).next_page()


class DataReportPanel(Vertical):
    report: DataReport | None = None
    _page, _example = 0, 0

    def compose(self) -> ComposeResult:
        yield Static(id="summary")
        yield ReportPage(Static(id="page"))

    def show(self, report: DataReport | None) -> None:
        if report is None or self.report is None:
            self._page, self._example = (0, 0)
        self.report, self.display = report, report is not None
        if report:
            self.query_one("#summary", Static).update(summary_view(report))
            self._draw()

    def focus_page(self) -> None:
        self.query_one(ReportPage).focus()

    def turn(self, by: int) -> None:
        self._page, self._example = 0, self._example + by
        self._draw()

    def next_page(self) -> None:
        self._page = (self._page + 1) % len(_PAGES)
        self._draw()

    def _draw(self) -> None:
        if (report := self.report) is None:
            return
        frame, content, notices = self.query_one(ReportPage), self.query_one("#page", Static), report.notices()
        names = ["Examples", "Lengths", plural(len(notices), "notice")]
        styles = ["", "", "yellow" if notices else ""]
        styles[self._page] += " bold reverse"
        frame.border_title = Text("│").join(Text(f" {n} ", s.strip()) for n, s in zip(names, styles, strict=True))
        frame.border_subtitle = ""
        if _PAGES[self._page] == "lengths":
            content.update(histogram_view(report))
        elif _PAGES[self._page] == "examples" and report.examples:
            at = self._example % len(report.examples)
            content.update(example_view(report.examples[at]))
            place = f" · row {report.examples[at].row} · {at + 1} of the first {len(report.examples)}"
            frame.border_subtitle = Text.assemble(("trained", TRAINED_STYLE), " ", ("context", "dim"), place)
        else:
            rows = [literal(f"{row.place} {row.reason}") for row in report.dropped[:_MAX_LISTED_ROWS]]
            content.update(Group(notices_view(notices), *rows) if notices else "Nothing was dropped or changed.")
        frame.scroll_home(animate=False)

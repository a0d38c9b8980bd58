"""This pane shows an evaluation, one page at a time."""

from typing import ClassVar

from rich.text import Text
from textual.binding import Binding, BindingType

from finetune_engine.contract.evaluation import EvalReport
from finetune_tui.views.evaluation import replies_view, scores_view
from finetune_tui.views.reports import with_notices
from finetune_tui.views.task_scores import task_views
from finetune_tui.widgets.pages import EXAMPLES, Pages


class EvalPages(Pages):
    """Its pages are the task's pictures, if it has any, the table of scores, and the examples."""

    hint = "Space turns the page, ←→ browses the examples"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("space", "next_page", "Show the next page", show=False),
        Binding("left", "browse(-1)", "Previous example", show=False),
        Binding("right", "browse(1)", "Next example", show=False),
    ]

    def show(self, report: EvalReport) -> None:
        scores_title = "Scores !" if report.notices else "Scores"
        pages = task_views(report.tuned)
        pages |= {scores_title: with_notices(scores_view(report), report), EXAMPLES: ""}
        examples = [
            (
                replies_view(example, report.base_name),
                Text(f"←→ · Worst first: {number} of {len(report.examples)} · row {example.row}"),
            )
            for number, example in enumerate(report.examples, 1)
        ]
        self.rewind()
        self.show_pages(pages, examples, scores_title if report.notices else None)

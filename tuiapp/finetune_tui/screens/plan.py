"""Plan: the three methods side by side."""

from dataclasses import replace
from typing import ClassVar, get_args

from rich.console import Group
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import HorizontalGroup, VerticalScroll
from textual.events import Click
from textual.widgets import Static

from finetune_engine.errors import InputError
from finetune_engine.hardware import GAUDI_UNTESTED
from finetune_engine.plan.options import Option
from finetune_engine.plan.recommend import Plan
from finetune_engine.precision import PrecisionReport
from finetune_engine.protocol import Progress
from finetune_engine.runs.client import Worker
from finetune_engine.runs.create import plan_run
from finetune_engine.spec import METHOD_NAMES, Method
from finetune_tui.draft import Draft
from finetune_tui.screens.dialogs import ChoiceDialog, TextDialog
from finetune_tui.screens.review import ReviewScreen
from finetune_tui.screens.settings import SettingsDialog
from finetune_tui.screens.step import Step
from finetune_tui.views.data import notices_view
from finetune_tui.views.plan import option_view, settings_view
from finetune_tui.views.precision import precision_view

_METHODS: tuple[Method, ...] = get_args(Method)
_STRATEGIES = {
    "": "Let the planner choose",
    "single": "One device",
    "ddp": "DDP: the whole model on each device; the fastest",
    "fsdp": "FSDP: everything split over the devices; the least memory",
    "zero2": "ZeRO-2: gradients and optimizer split; needs DeepSpeed",
}


class PlanScreen(Step):
    STEP = "Plan"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "next", "Continue"),
        Binding("left", "move(-1)", show=False, priority=True),
        Binding("right", "move(1)", "Method", key_display="←→", priority=True),
        Binding("d", "strategy", "Devices"),
        Binding("s", "settings", "Settings"),
        Binding("p", "check_precision", "Precision"),
    ]

    def __init__(self, draft: Draft) -> None:
        super().__init__()
        self._draft = draft
        self.plan: Plan | None = None
        self._precision_worker: Worker | None = None

    @property
    def option(self) -> Option | None:
        if self.plan is None:
            return None
        picked = (option for option in self.plan.options if option.spec.method == self._draft.method)
        return next(picked, self.plan.recommended or self.plan.options[-1])

    def compose_body(self) -> ComposeResult:
        with HorizontalGroup(id="options"):
            for method in _METHODS:
                card = Static(id=method, classes="card")
                card.border_title = METHOD_NAMES[method]
                yield card
        yield VerticalScroll(Static(id="details"))

    def on_mount(self) -> None:
        self._replan({})

    def on_click(self, event: Click) -> None:
        for method in _METHODS:
            if event.widget and event.widget.id == method:
                self._pick(method)

    def action_move(self, by: int) -> None:
        if self.option:
            self._pick(_METHODS[(_METHODS.index(self.option.spec.method) + by) % len(_METHODS)])

    def action_strategy(self) -> None:
        def replan(strategy: str | None) -> None:
            if strategy is not None:
                self._replan({"strategy": strategy})

        if not self.is_waiting:
            note = f" {GAUDI_UNTESTED}" * (self._draft.box.kind == "hpu")
            self.app.push_screen(ChoiceDialog(f"How should the devices be used?{note}", _STRATEGIES), replan)

    def action_settings(self) -> None:
        if not self.is_waiting:
            dialog = SettingsDialog(self._draft, self.option)
            self.app.push_screen(dialog, lambda change: self._replan(change) if change else None)

    def action_check_precision(self) -> None:
        def work(_: Worker, progress: Progress) -> PrecisionReport:
            # In a process of its own, which gives the GPU back whole before training starts.
            with own:
                return own.compare_precisions(spec, progress)

        if self.option and not self.is_waiting:
            spec = self.option.spec
            own = self._precision_worker = Worker()
            self.ask(
                "Comparing precisions", work, lambda report: self.app.push_screen(TextDialog(precision_view(report)))
            )

    def on_unmount(self) -> None:
        if self._precision_worker:
            self._precision_worker.close()

    def action_next(self) -> None:
        if self.is_waiting:
            return
        if self.plan is None or (option := self.option) is None:
            self._replan({})
        elif option.refusal:
            self.show_error(option.refusal)
        elif not option.fits:
            advice = "Pick a method that fits." if self.plan.recommended else self.plan.misfit().next_step
            self.show_error(InputError(f"{METHOD_NAMES[option.spec.method]} does not fit", option.shortfall, advice))
        else:
            if option is not self.plan.recommended:
                chosen = (*option.spec.set_by_user, "method")
                option = replace(option, spec=option.spec.model_copy(update={"set_by_user": chosen}))
            self.app.push_screen(ReviewScreen(self._draft, self.plan, option))

    def _replan(self, change: dict[str, str]) -> None:
        def accept(plan: Plan) -> None:
            self._draft.update(change)  # Only now, so that a refused value is not kept.
            self.plan = plan
            self._draw()

        draft = self._draft
        self.ask(
            "Planning", lambda engine, progress: plan_run(draft.request(change), draft.box, engine, progress), accept
        )

    def _pick(self, method: Method) -> None:
        self._draft.method = method
        self._draw()

    def _draw(self) -> None:
        if self.plan is None or (picked := self.option) is None:
            return
        for option in self.plan.options:
            card = self.query_one(f"#{option.spec.method}", Static)
            card.update(option_view(self.plan, option))
            card.set_class(option is picked, "picked")
        notices = [*picked.warnings, *(self.plan.data.notices() if self.plan.data else [])]
        self.query_one("#details", Static).update(Group(settings_view(self.plan, picked), "", notices_view(notices)))

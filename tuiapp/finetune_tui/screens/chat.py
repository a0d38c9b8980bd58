"""Chat with a run's model."""

from collections.abc import Sequence
from itertools import cycle
from typing import ClassVar

from textual import getters
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.widgets import Input, Static

from finetune_engine.errors import FinetuneError
from finetune_engine.folder import RunFolder
from finetune_engine.protocol import Progress
from finetune_engine.runs.client import Worker
from finetune_tui.screens.step import Step
from finetune_tui.text import literal


class _Message(Input):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "submit", "Send")]


class ChatScreen(Step):
    STEP = "Chat"
    AUTO_FOCUS = "Input"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "suggest", "A prompt from the data", priority=True),
        Binding("ctrl+s", "stop", "Stop"),
        Binding("ctrl+l", "clear", "Clear"),
        Binding("pageup", "scroll(-1)", show=False),
        Binding("pagedown", "scroll(1)", show=False),
    ]

    field = getters.query_one(Input)
    transcript = getters.query_one("#transcript", VerticalScroll)

    def __init__(self, folder: RunFolder, base: bool = False, sample_prompts: Sequence[str] = ()) -> None:
        super().__init__()
        self._folder, self._base = folder, base
        self._suggestions = cycle(sample_prompts) if sample_prompts else None
        self._loaded_in: Worker | None = None
        self._is_replying = self._send_when_loaded = False
        self.messages: list[dict[str, str]] = []

    def compose_body(self) -> ComposeResult:
        yield VerticalScroll(id="transcript", can_focus=False)
        yield _Message(placeholder="Ask the base model" if self._base else "Ask your model")

    def on_mount(self) -> None:
        self.transcript.anchor()
        self._load()

    def on_unmount(self) -> None:
        self.app.release_engine()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return {"suggest": self._suggestions is not None, "stop": self._is_replying}.get(action, True)

    def action_suggest(self) -> None:
        if self._suggestions:
            self.field.value = next(self._suggestions)
            self.field.action_end()

    def action_scroll(self, pages: int) -> None:
        (self.transcript.scroll_page_down if pages > 0 else self.transcript.scroll_page_up)()

    def action_stop(self) -> None:
        self.app.cancel_request()

    def action_clear(self) -> None:
        if self._is_replying:
            self.abandon_request()
            self._set_replying(False)
        self.messages = []
        self.transcript.remove_children()

    def on_input_submitted(self) -> None:
        self.action_send()

    def action_send(self) -> None:
        if not self.field.value.strip() or self._is_replying:
            return
        if self._loaded_in is not self.app.engine():  # Still loading, or its process has died.
            self._send_when_loaded = True
            if not self.is_waiting:
                self._load()
            return
        prompt, self.field.value = self.field.value, ""
        self._reply_to(prompt)

    def _load(self) -> None:
        def ready(continues_text: bool) -> None:
            self._loaded_in = engine
            if continues_text:
                self.field.placeholder = "Write a beginning, and the model continues it"
            if self._send_when_loaded:
                self._send_when_loaded = False
                self.action_send()

        engine = self.app.engine()
        self.ask("Loading the model", lambda _, progress: engine.load_chat(self._folder, self._base, progress), ready)

    def _reply_to(self, prompt: str) -> None:
        app, asked, pieces = self.app, [*self.messages, {"role": "user", "content": prompt}], list[str]()
        question, answer = Static(literal(prompt), classes="user"), Static(classes="assistant")
        self.transcript.mount(question, answer)
        self.transcript.anchor()

        def add(text: str) -> None:
            pieces.append(text)
            answer.update(literal("".join(pieces)))

        def work(engine: Worker, _: Progress) -> list[str]:
            return engine.reply(asked, lambda text: app.deliver(add, text))

        def finish(notices: list[str]) -> None:
            self._set_replying(False)
            self.messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]
            self.transcript.mount_all(Static(literal(notice), classes="notice") for notice in notices)

        def fail(error: FinetuneError) -> None:
            self._set_replying(False)
            self.transcript.remove_children([question, answer])
            self.field.value = self.field.value or prompt
            self.show_error(error)

        self._set_replying(True)
        self.ask("Writing", work, finish, fail)

    def _set_replying(self, is_replying: bool) -> None:
        self._is_replying = is_replying
        self.refresh_bindings()

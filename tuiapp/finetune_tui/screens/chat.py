"""The Chat screen talks to a run's model, alone or beside its base model."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from pydantic import ValidationError
from textual import getters
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import HorizontalGroup, VerticalGroup, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Input, Label, Static

from finetune_engine.commands.chat import Chat, LoadChat
from finetune_engine.contract.errors import FinetuneError
from finetune_engine.contract.inference import ChatReport, Sampling
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.runs.conversation import ChatHistory, held_out_prompts
from finetune_engine.util.progress import Progress
from finetune_engine.util.units import escape_controls
from finetune_engine.worker.client import Worker
from finetune_tui.dialogs.basic import ChoiceDialog
from finetune_tui.screens.base import WizardScreen
from finetune_tui.text import literal
from finetune_tui.widgets.conversation import MessageInput, ReplyPanel
from finetune_tui.widgets.field import LiteralInput

_FIELDS = {
    "system_prompt": ("System", "None"),
    "temperature": ("Temperature", "0 is greedy; 0.7 is lively"),
    "top_p": ("Top-p", "1 keeps every token"),
    "max_tokens": ("Max tokens", "1,024; for plain text, 128"),
}
"""The label and the placeholder of each field."""


class ChatScreen(WizardScreen):
    """Loads the model in the worker, and streams its replies. A speaker is "tuned" or "base"."""

    STEP = "Chat"
    HELP = "Talk to the model. With Compare on, its base answers too. Replies are greedy until you set a temperature."
    AUTO_FOCUS = "MessageInput"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "suggest", "Suggest", priority=True, tooltip="Suggest a held-out prompt"),
        Binding("ctrl+s", "stop", "Stop"),
        Binding("ctrl+r", "retry", "Retry"),
        Binding("f2", "sampling", "Settings", tooltip="Set the system prompt and sampling"),
        Binding("f3", "compare", "Compare", tooltip="Show the base model's reply as well"),
        Binding("f4", "checkpoint", "Choose a checkpoint", show=False),
        Binding("f5", "save", "Save the transcript", show=False),
        Binding("ctrl+l", "clear", "Clear", show=False),
        Binding("pageup", "scroll(-1)", "Scroll up", show=False, priority=True),
        Binding("pagedown", "scroll(1)", "Scroll down", show=False, priority=True),
    ]

    field = getters.query_one(MessageInput)
    transcript = getters.query_one("#transcript", VerticalScroll)

    def __init__(
        self,
        folder: RunFolder,
        base: bool = False,
        checkpoint: str | None = None,
        prompts: Sequence[str] = (),
        task: str | None = None,
    ) -> None:
        """Prepare a chat, which suggests `prompts` if the run has no held-out ones."""
        super().__init__()
        self._folder = folder
        self._checkpoint = checkpoint
        self._answered_task = task
        self._default_speakers = ["base" if base else "tuned"]
        self._suggestions = [escape_controls(prompt) for prompt in held_out_prompts(folder) or prompts]
        self._sampling = Sampling()
        self._speakers = self._default_speakers
        self._worker_with_model: Worker | None = None
        self._is_replying = False
        self._is_stopped = False
        self._send_when_loaded = False
        self._continues_text = False
        self.conversation = ChatHistory()

    def compose_body(self) -> ComposeResult:
        yield Label(id="speaker", classes="hint")
        yield VerticalScroll(id="transcript", can_focus=False)
        yield MessageInput(placeholder="Enter sends, ctrl+j starts a new line", highlight_cursor_line=False)

    def on_mount(self) -> None:
        self._load()

    def on_unmount(self) -> None:
        self.app.close_worker()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "suggest":
            return bool(self._suggestions) and self.is_mounted and self.field.text in ("", *self._suggestions)
        if action in ("retry", "save"):
            return bool(self.conversation.turns) and not self._is_replying
        return {"stop": self._is_replying, "checkpoint": not self._is_replying}.get(action, True)

    def action_suggest(self) -> None:
        index = self._suggestions.index(self.field.text) + 1 if self.field.text else 0
        self._set_message(self._suggestions[index % len(self._suggestions)])

    def action_scroll(self, pages: int) -> None:
        if pages > 0:
            self.transcript.scroll_page_down()
        else:
            self.transcript.scroll_page_up()

    def action_stop(self) -> None:
        self._is_stopped = True
        self.app.cancel_request()

    def action_retry(self) -> None:
        if self._is_loaded():
            self.transcript.query(".turn").last().remove()
            self._reply_to(self.conversation.turns.pop().prompt)

    def action_clear(self) -> None:
        if self._is_replying:
            self.action_stop()
            self.abandon_request()
        self.conversation = ChatHistory()
        self.transcript.remove_children()
        self._set_replying(False)

    def action_compare(self) -> None:
        self._speakers = self._default_speakers if len(self._speakers) > 1 else ["tuned", "base"]
        self._update_heading()

    def action_sampling(self) -> None:
        def use(sampling: Sampling) -> None:
            self._sampling = sampling
            self._update_heading()

        self.ask(SamplingDialog(self._sampling, self._folder.read_spec().system_prompt), use)

    def action_checkpoint(self) -> None:
        def use(name: str | None) -> None:
            if name is not None:
                self.action_stop()  # A message that was waiting for the model may have gone out meanwhile.
                self._set_replying(False)
                self._checkpoint = name or None
                self._worker_with_model = None
                self._load()

        labels = {"": "The result"} if self._folder.model_dir.is_dir() else {}
        labels |= {name: name for name in self._folder.usable_checkpoints()}
        self.app.push_screen(ChoiceDialog("Which weights?", labels), use)

    def action_save(self) -> None:
        with self.showing_errors():
            self.transcript.mount(Static(literal(f"Saved {self.conversation.save(self._folder)}"), classes="notice"))

    def on_message_input_sent(self) -> None:
        if not self.field.text.strip() or self._is_replying:
            return
        if not self._is_loaded():
            self._send_when_loaded = True
            return
        prompt = self.field.text
        self._set_message("")
        self._reply_to(prompt)

    def _set_message(self, text: str) -> None:
        self.field.text = text
        self.field.move_cursor(self.field.document.end)

    def _is_loaded(self) -> bool:
        """Return whether the worker holds the model. If its process has died, start loading the model again."""
        if self._worker_with_model is not self.app.worker() and not self.is_waiting:
            self._load()
        return self._worker_with_model is self.app.worker()

    def _load(self) -> None:
        def ready(continues_text: bool) -> None:
            self._worker_with_model = worker
            self._continues_text = continues_text
            if continues_text:
                self.field.placeholder = "Write a beginning, and the model continues it"
            if self._send_when_loaded:
                self._send_when_loaded = False
                self.on_message_input_sent()

        worker = self.app.worker()
        self._update_heading()
        is_base = self._default_speakers == ["base"]
        self.run_command(LoadChat(self._folder, is_base, self._checkpoint, self._answered_task), ready)

    def _update_heading(self) -> None:
        temperature = f"temperature {self._sampling.temperature:g}" if self._sampling.temperature else "greedy"
        parts = [" beside ".join(self._speakers).capitalize(), self._checkpoint, temperature, self._folder.path.name]
        self.query_one("#speaker", Label).update(literal(" · ".join(filter(None, parts))))

    def _reply_to(self, prompt: str) -> None:
        """Add a turn to the transcript, and stream each speaker's reply into it."""
        # `work` runs on another thread, so it keeps these as they are now.
        app = self.app
        sampling = self._sampling
        conversation = self.conversation
        panels = {speaker: ReplyPanel(speaker.capitalize(), not self._continues_text) for speaker in self._speakers}
        turn = VerticalGroup(Static(literal(prompt), classes="user"), HorizontalGroup(*panels.values()), classes="turn")
        self.transcript.mount(turn)
        self.transcript.anchor()

        def work(worker: Worker, _: Progress) -> dict[str, ChatReport]:
            return {
                speaker: worker.run(
                    Chat(conversation.messages_for(prompt, speaker), speaker == "base", sampling),
                    on_text=panel.add,
                    on_reasoning=partial(panel.add, is_reasoning=True),
                )
                for speaker, panel in panels.items()
                if not self._is_stopped and app.is_running
            }

        def finish(replies: dict[str, ChatReport]) -> None:
            conversation.add(prompt, {speaker: panels[speaker].text for speaker in panels})
            for speaker, panel in panels.items():
                reply = replies.get(speaker)
                panel.finish("stopped" if self._is_stopped or not reply else _summary(reply))
                prefix = f"{speaker.capitalize()}: " if len(panels) > 1 else ""
                for notice in reply.notices if reply else []:
                    turn.mount(Static(literal(prefix + notice), classes="notice"))
            self._set_replying(False)

        def fail(error: FinetuneError) -> None:
            self._set_replying(False)
            turn.remove()
            self._set_message(self.field.text or prompt)
            self.show_error(error)

        self._is_stopped = False
        self._set_replying(True)
        self.request("Writing", work, finish, fail)

    def _set_replying(self, is_replying: bool) -> None:
        self._is_replying = is_replying
        self.refresh_bindings()


def _summary(reply: ChatReport) -> str:
    confidence = "" if reply.confidence is None else f"confidence {reply.confidence:.1%}"
    speed = f"{reply.tokens / reply.seconds:.0f} tokens/s" if reply.tokens or not confidence else ""
    return " · ".join(filter(None, [confidence, reply.probabilities_text or speed]))


class SamplingDialog(ModalScreen[Sampling]):
    """Returns the new sampling settings, or None after Esc."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", "Cancel")]

    def __init__(self, sampling: Sampling, trained_with: str | None) -> None:
        super().__init__()
        system_prompt = trained_with if sampling.system_prompt is None else sampling.system_prompt
        self._values = sampling.model_dump(exclude_defaults=True) | {"system_prompt": system_prompt or ""}

    def compose(self) -> ComposeResult:
        with VerticalGroup(classes="dialog") as frame:
            frame.border_title = "Chat settings"
            frame.border_subtitle = "Tab moves, Enter applies, Esc cancels"
            for key, (label, hint) in _FIELDS.items():
                with HorizontalGroup(classes="field"):
                    yield Label(label)
                    yield LiteralInput(str(self._values.get(key, "")), hint, id=key, compact=True)
            yield Static(id="error")

    def on_input_submitted(self) -> None:
        given = {field.id: field.value for field in self.query(Input) if field.value or field.id == "system_prompt"}
        try:
            self.dismiss(Sampling.model_validate(given))
        except ValidationError as error:
            messages = (f"{_FIELDS[str(detail['loc'][0])][0]}: {detail['msg']}." for detail in error.errors())
            self.query_one("#error", Static).update(literal(" ".join(messages), "red"))

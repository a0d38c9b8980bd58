"""Turns a reply's tokens into text as they are generated."""

from collections.abc import Collection, Sequence

from finetune_engine.data.render import Renderer

_CONTEXT_TOKENS = 8


class TextStream:
    """Gives out text without the template's framing, never part of a character, and never part of a stop string."""

    def __init__(
        self,
        renderer: Renderer,
        stop_ids: Collection[int],
        continued_ids: Sequence[int] | None = None,
        stop_strings: Sequence[str] = (),
    ) -> None:
        """`continued_ids` is the prompt if the text continues it, and None if the text is a reply in a chat."""
        self._renderer = renderer
        self._stop_ids = stop_ids
        self._stop_strings = [stop for stop in stop_strings if stop]
        # A continuation is decoded after its prompt's end, since some tokenizers drop the space before a first word.
        self._ids = list((continued_ids or [])[-_CONTEXT_TOKENS:])
        self._hidden_prefix = renderer.reply_prefix if continued_ids is None else renderer.decode(self._ids, True)
        self._sent_characters = 0
        self.has_met_stop_string = False

    def add(self, token: int, is_last: bool) -> str:
        """Take the next token, and return the text that can now be shown."""
        if token not in self._stop_ids:
            self._ids.append(token)
        text = self._renderer.decode(self._ids, skip_special=True)
        if not is_last and (text.endswith("\N{REPLACEMENT CHARACTER}") or self._hidden_prefix.startswith(text)):
            return ""
        text = text.removeprefix(self._hidden_prefix)
        if stops := [text.index(stop) for stop in self._stop_strings if stop in text]:
            self.has_met_stop_string = True
            text = text[: min(stops)]
        elif not is_last:
            text = text[: len(text) - self._undecided_characters(text)]
        new_text = text[self._sent_characters :]
        self._sent_characters += len(new_text)
        return new_text

    def _undecided_characters(self, text: str) -> int:
        """Return the length of the longest ending of the text that a stop string starts with."""
        lengths = (
            length
            for stop in self._stop_strings
            for length in range(1, min(len(stop), len(text)) + 1)
            if text.endswith(stop[:length])
        )
        return max(lengths, default=0)

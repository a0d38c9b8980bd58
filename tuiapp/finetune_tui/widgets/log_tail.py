"""This pane shows the end of the engine's log."""

import os
import re
from pathlib import Path

from textual.widgets import Log

from finetune_engine.contract.errors import redact
from finetune_engine.util.text import escape_controls

_MAX_BYTES_AT_ONCE = 2**16
_STYLE_CODE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class LogTail(Log):
    """Follows a log file, with secrets hidden and escape codes removed."""

    def __init__(self, path: Path) -> None:
        super().__init__(max_lines=1000, auto_scroll=False)
        self._path = path
        self._read_to = 0
        self.border_title = "Log"

    def on_mount(self) -> None:
        self.anchor()  # `auto_scroll` loses the end for good when the pane is resized.

    def catch_up(self) -> None:
        """Show the lines written since the last call; or only the last of them, after a flood."""
        try:
            with self._path.open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                start = file.seek(max(self._read_to, size - _MAX_BYTES_AT_ONCE))
                whole_lines = file.read(_MAX_BYTES_AT_ONCE).rpartition(b"\n")[0]
        except OSError:
            return
        if whole_lines:
            self._read_to = start + len(whole_lines) + 1
            lines = _STYLE_CODE.sub("", redact(whole_lines.decode(errors="replace"))).split("\n")
            # A progress bar redraws its line after each carriage return.
            self.write_lines(escape_controls(line.rstrip("\r").rpartition("\r")[2]) for line in lines)

"""Takes out of a text whatever tells who the user is or where their files are."""

import contextlib
import getpass
import os
import re
import socket
import sys
from pathlib import Path

from finetune_engine.contract.errors import redact
from finetune_engine.util.locations import cache_dir, expand_home, model_cache_dir

_URL = re.compile(r"\b[a-z][a-z0-9+]*://[^\s\"'<>]+")
_BEARER = re.compile(r"\b(Bearer|Basic) [\w.~+/=-]{8,}")
_EMAIL = re.compile(r"[\w.+-]+@[\w-]+(?:\.[\w-]+)+")
_IP_ADDRESS = re.compile(
    r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\.?\w)|(?<![\w:])(?:[0-9a-f]{1,4}::?){3,7}[0-9a-f]{1,4}\b"
)
_GPU_UUID = re.compile(r"\b(?:GPU|MIG)-[0-9a-f-]{8,}")
_REST_OF_PATH = r"[^\s\"',:;()\[\]]*(?<!\.)"
_QUOTED_PATH = r"(?<=\")~?/[^\"\n]+(?=\")|(?<=')~?/[^'\n]+(?=')"
_BARE_PATH = rf"(?<![\w/>])(?:~|\.\.?)?/(?=[\w.]){_REST_OF_PATH}"
_PUBLIC_END = re.compile(r".*/(?:(?:site|dist)-packages/|(?=python3\.\d+/|finetune_(?:engine|tui|kernels)/))(.+)")


def anonymise(text: str) -> str:
    """Return `text` with no secret, path, address, user name or host name.

    Of a path within an installed package, the part from the package's name on is kept, so a traceback can be read.
    """
    text = _BEARER.sub(r"\1 [hidden]", redact(text))
    text = _URL.sub("<url>", text)
    # The known folders are matched whole, because a space in one would otherwise be taken for the end of the path.
    known_paths = [rf"(?<![\w/]){re.escape(folder)}{_REST_OF_PATH}" for folder in _known_folders()]
    text = re.sub("|".join([_QUOTED_PATH, *known_paths, _BARE_PATH]), _hide_path, text)
    text = _EMAIL.sub("<email>", text)
    text = _IP_ADDRESS.sub("<address>", text)
    text = _GPU_UUID.sub("<gpu>", text)
    for name, placeholder in _names().items():
        text = re.sub(rf"(?<![A-Za-z0-9<]){re.escape(name)}(?![A-Za-z0-9])", placeholder, text)
    return text


def _hide_path(path: re.Match[str]) -> str:
    public_end = _PUBLIC_END.fullmatch(path[0])
    return f"<path>/{public_end[1]}" if public_end else "<path>"


def _known_folders() -> list[str]:
    """Return the folders that messages are likely to name, the longest first."""
    folders = [expand_home("~"), Path.cwd(), cache_dir(), model_cache_dir(), sys.prefix, *sys.path]
    names = {*map(str, folders), os.environ.get("TMPDIR", "")}
    return sorted((name for name in names if name.startswith("/") and name != "/"), key=len, reverse=True)


def _names() -> dict[str, str]:
    """Return the placeholder for each name of this host and this user."""
    host = socket.gethostname()
    names = {host: "<host>", host.partition(".")[0]: "<host>"}
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names[getpass.getuser()] = "<user>"
    return {name: placeholder for name, placeholder in names.items() if name}

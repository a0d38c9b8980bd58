"""Makes text safe to show in a terminal or to write into a document."""

_C0_CONTROLS = {code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\n\t"}
_C1_CONTROLS = dict.fromkeys(range(0x80, 0xA0), "\ufffd")
_SURROGATES = dict.fromkeys(range(0xD800, 0xE000), "\ufffd")
_VISIBLE = _C0_CONTROLS | _C1_CONTROLS | _SURROGATES | {0x7F: "\u2421"}


def escape_controls(text: str) -> str:
    """Return the text with control characters as visible symbols, so that an escape code reads as ␛[31m."""
    return text.translate(_VISIBLE)

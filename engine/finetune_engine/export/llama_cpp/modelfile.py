"""Ollama's Modelfile. Its template is in Go's language, and is worked out from what the Jinja one writes."""

import re

from finetune_engine.data.records import Conversation, RowError, WarningLog
from finetune_engine.data.render import Renderer
from finetune_engine.export.llama_cpp.prompting import Prompting
from finetune_engine.export.llama_cpp.refusal import unsupported

_SYSTEM, _USER, _REPLY = "Xsystem", "Xquestion", "Zanswer"


def modelfile(name: str, renderer: Renderer, prompting: Prompting, system: str | None) -> tuple[str, list[str]]:
    """The text for the GGUF file `name`, and notices about it."""
    lines, notices = [f"FROM ./{name}"], []
    if prompting.template is None:
        lines.append('TEMPLATE """{{ .Prompt }}"""')
    else:
        if system and system not in _render(renderer, system, 1):  # Many templates trim it, and Ollama cannot.
            system = system.strip()
        # A Modelfile has no escapes, so what it cannot quote goes into the template, which has.
        default = system if system and not _can_quote(system) else ""
        (with_system, is_exact), (without, is_also_exact) = (_turns(renderer, prompting, s) for s in (_SYSTEM, None))
        choose = "{{ $system := or .System " + _go_string(default) + " }}" if default else "{{ $system := .System }}"
        body = "{{ if $system }}" + with_system + "{{ else }}" + without + "{{ end }}"
        lines.append(f'TEMPLATE """{choose}{body}"""')
        if system and not default:
            lines.append(f'SYSTEM """{system}"""')
        if not (is_exact and is_also_exact):
            notices.append("The Modelfile frames a first message as training did, but later ones may differ.")
    stops = renderer.tokenizer.convert_ids_to_tokens(prompting.end_ids)
    lines += [f'PARAMETER stop """{stop}"""' for stop in stops if _can_quote(stop)]
    # Ollama's own penalty on repeats would count against the end token.
    lines += ["PARAMETER repeat_penalty 1", "PARAMETER temperature 0"]
    return "\n".join(lines) + "\n", notices


def _turns(renderer: Renderer, prompting: Prompting, system: str | None) -> tuple[str, bool]:
    """The template for conversations with a system prompt, or for those without; and whether it is exact."""
    alone, several = (_frames(renderer, prompting, system, questions) for questions in (1, 3))
    if len(alone) != 2 or len(several) != 6:
        raise unsupported("Its chat template does not write each message once, so no Modelfile can follow from it.")
    (before_only, after_last), (before_first, after_first, before_middle, after_middle, before_last, end) = (
        alone,
        several,
    )
    text = (
        "{{ $first := true }}{{ range $i, $m := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        '{{ if eq $m.Role "user" }}'
        + ("{{ if and $first $last }}" + before_only + "{{ else if $first }}" + before_first)
        + ("{{ else if $last }}" + before_last + "{{ else }}" + before_middle + "{{ end }}")
        + ("{{ $m.Content }}{{ if $last }}" + after_last + "{{ else }}" + after_first + "{{ end }}")
        + '{{ $first = false }}{{ else if eq $m.Role "assistant" }}{{ $m.Content }}{{ end }}{{ end }}'
    )
    return text, (after_first, after_last) == (after_middle, end)


def _frames(renderer: Renderer, prompting: Prompting, system: str | None, questions: int) -> list[str]:
    """What stands around and between the messages, as Go template code."""
    prompt = prompting.opening + _render(renderer, system, questions)
    if prompting.adds_bos:
        prompt = prompt.removeprefix(renderer.tokenizer.bos_token)
    return [
        "{{ $system }}".join("{{ " + _go_string(text) + " }}" if text else "" for text in frame.split(_SYSTEM))
        for frame in re.split(f"{_USER}|{_REPLY}", prompt)
    ]


def _render(renderer: Renderer, system: str | None, questions: int) -> str:
    exchange = [{"role": "user", "content": _USER}, {"role": "assistant", "content": _REPLY}]
    messages = [{"role": "system", "content": system}] if system else []
    adapted = renderer.template.adapt(Conversation(0, messages + (exchange * questions)[:-1]), WarningLog())
    try:
        return renderer.template.render(adapted.messages, None, generation_prompt=True)
    except RowError as error:
        raise unsupported(f"No Modelfile can be worked out, since a plain conversation {error}.") from None


def _can_quote(text: str) -> bool:
    """Ollama ends a value at three quotes, and drops whatever is not printable."""
    return '"""' not in text and all(char.isprintable() or char in "\n\t" for char in text)


def _go_string(text: str) -> str:
    def escaped(char: str) -> str:
        if char.isprintable() and char not in '"\\':
            return char
        return r"\n" if char == "\n" else f"\\u{ord(char):04x}" if ord(char) < 2**16 else f"\\U{ord(char):08x}"

    return '"' + "".join(map(escaped, text)) + '"'

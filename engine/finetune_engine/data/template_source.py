"""This module edits a chat template's Jinja source, to fix its date and to set its variables.

An edited template is saved with the result, so that every program which runs the model renders prompts as in training.
"""

import datetime
import json
import re
from collections.abc import Mapping
from functools import lru_cache

from finetune_engine.contract.spec import is_template_variable
from finetune_engine.data.records import RowError


def with_variables(template: str, variables: Mapping[str, object]) -> str:
    """Return the template with a default for each variable. A caller's own value, or an earlier default, wins."""
    if refused := [name for name in variables if not is_template_variable(name)]:
        raise RowError(f"sets '{refused[0][:40]}', which cannot be a variable of a chat template")
    lines = "".join(
        f"{{% set {name} = {name} if {name} is defined else {jinja_literal(value)} %}}\n"
        for name, value in variables.items()
    )
    return template if template.startswith(lines) else lines + template


def jinja_literal(value: object) -> str:
    """Return a JSON value as Jinja source."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{jinja_literal(key)}: {jinja_literal(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(jinja_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False, default=str)


@lru_cache(maxsize=4)
def with_frozen_date(template: str, date: datetime.date) -> str:
    """Return the template with `strftime_now` fixed to `date`.

    transformers passes no function into a template, so a macro takes the place of its clock.
    """
    if "strftime_now" not in template:
        return template
    codes = dict.fromkeys(re.findall(r"%-?[A-Za-z]", template))
    filters = "".join(f" | replace('{code}', {json.dumps(date.strftime(code))})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template

"""Printing results, as text or as JSON."""

import json
from collections.abc import Mapping
from typing import Any

from splatkit.core.terminal import printable


def print_facts(facts: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(facts, allow_nan=False))
        return
    shown = {name: value for name, value in facts.items() if value not in (None, [], {})}
    width = max(map(len, shown), default=0) + 2
    for name, value in shown.items():
        is_list = isinstance(value, list) and all(isinstance(item, str) for item in value)
        text = ("\n" + " " * width).join(value) if is_list else _text(value)
        print(printable(f"{name.replace('_', ' '):{width}}{text}"))


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{name}: {_text(item)}" for name, item in value.items())
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_text, value))})"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.3f}" if abs(value) >= 1000 else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else str(value)

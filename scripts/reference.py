"""Writes the manual's reference of commands, settings and Python names, from the source.

    python scripts/reference.py

The pages are committed, so that they can be read without a build. A test holds them current.
"""

import argparse
import functools
import importlib
import inspect
import re
import typing
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import tyro

from splatkit.cli.main import COMMANDS

FOLDER = Path(__file__).resolve().parents[1] / "docs" / "reference"
NOTICE = "<!-- Written by scripts/reference.py from the source. Edit the docstrings instead. -->"
PUBLIC_MODULES = ("splatkit", "splatkit.compat", "splatkit.tcnn", "splatkit.extend")
FURTHER_NAMES = {
    "splatkit.scenes": ("load_scene", "SceneOptions", "PhotoCache"),
    "splatkit.scenes.sfm": ("solve_capture", "triangulate"),
    "splatkit.scenes.synth": ("generate_scene", "sample_surfaces"),
    "splatkit.core.transforms": ("move", "rotate", "scale", "transform", "flip_axes", "merge"),
    "splatkit.formats": ("write_sog",),
    "splatkit.compress.sog": ("write_sog_for_cameras",),
}
_DEFAULT = re.compile(r"\s*\((?:default: (.*?)|(required)|repeatable.*?)\)$")


def pages() -> dict[str, str]:
    """The text of each page, by its file's name."""
    made = {"commands.md": _commands(), "settings.md": _settings(), "python.md": _python()}
    return {
        name: "\n\n".join([NOTICE, *filter(None, parts)]) + "\n" for name, parts in made.items()
    }


def parser_of(command: str) -> argparse.ArgumentParser:
    flags = importlib.import_module(f"splatkit.cli.{command}").Flags
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return tyro.extras.get_parser(flags)


def described(action: argparse.Action) -> tuple[str, str]:
    """A flag's meaning, and its default."""
    text = " ".join(str(action.help).replace("%%", "%").split())
    found = _DEFAULT.search(text)
    default = (found[1] or found[2] or "") if found else ""
    return _DEFAULT.sub("", text), "" if default in ("None", "''") else default


def _commands() -> Iterator[str]:
    yield "# Commands"
    yield (
        "The exit status is 0 when done, 2 for bad input or usage, and 1 for anything else, an "
        "interruption included. `--json` puts one JSON object on standard output and all else on "
        "standard error. MODEL is a run folder or any [model file](../formats/models.md). Sizes "
        "are written like `500MB` or `1.5GiB`."
    )
    for command in COMMANDS:
        parser = parser_of(command)
        yield f"## {command}"
        yield parser.description or ""
        if command == "train":
            yield "Its flags are [the settings](settings.md)."
            continue
        groups = _groups(parser)
        yield from _table(a for g in groups if not _is_capture(g) for a in g._group_actions)
        if any(map(_is_capture, groups)):
            yield "It also takes [`--capture.*`](settings.md#capture)."


def _settings() -> Iterator[str]:
    yield "# Settings"
    yield (
        "The flags of `splatkit train`. In a config file, `--splats.sh-degree 1` is "
        '`sh_degree = 1` under `[splats]`, and in Python it is `splats={"sh_degree": 1}`. '
        "A switch is turned off by `no-` before its last part, as in `--splats.no-exposure`."
    )
    for group in _groups(parser_of("train")):
        yield f"## {str(group.title).removesuffix('options').strip() or 'The run'}"
        yield group.description or ""
        yield from _table(group._group_actions)


def _groups(parser: argparse.ArgumentParser) -> list[Any]:
    return [group for group in parser._action_groups if group._group_actions]


def _is_capture(group: Any) -> bool:
    return bool(group.title == "capture options")


def _table(actions: Iterable[argparse.Action]) -> Iterator[str]:
    rows = ["| Flag | Default | Meaning |", "|---|---|---|"]
    for action in actions:
        if action.dest == "help":
            continue
        value = re.sub(r"\{None\}\||None,", "", str(action.metavar or "")).replace("|", " or ")
        usage = " ".join([*action.option_strings[:1], value]).strip()
        meaning, default = described(action)
        default = {"True": "on", "False": "off"}.get(default, default)
        rows.append(f"| `{usage}` | {_as_text(default)} | {_as_text(meaning)} |")
    yield "\n".join(rows)


def _as_text(text: str) -> str:
    """Outside of code, Markdown would take these for markup."""
    parts = re.split(r"(`[^`]*`)", text)
    parts[::2] = [re.sub(r"([|*])", r"\\\1", part).replace("<", "&lt;") for part in parts[::2]]
    return "".join(parts)


def public_names() -> Iterator[tuple[str, str, Any]]:
    """Each one's module, name and value."""
    modules = {name: importlib.import_module(name).__all__ for name in PUBLIC_MODULES}
    for module, names in (modules | FURTHER_NAMES).items():
        for name in sorted(names, key=str.casefold):
            yield module, name, getattr(importlib.import_module(module), name)


def _python() -> Iterator[str]:
    yield "# Python names"
    yield "These are public; all else may change. Bad input raises `splatkit.InputError`."
    last, seen = "", dict[int, str]()
    for module, name, value in public_names():
        if module != last:
            yield f"## {(last := module)}"
        yield f"### {module}.{name}"
        if (first := seen.setdefault(id(value), f"{module}.{name}")) != f"{module}.{name}":
            yield f"The same as `{first}`."
            continue
        yield from _entry(name, value)
        for member, inner in _members(value):
            yield f"#### {name}.{member}"
            yield from _entry(member, inner)


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    """A class's public methods and properties: those that the written manual names."""
    for name in dir(value) if inspect.isclass(value) else ():
        inner = inspect.getattr_static(value, name)
        function = inner.fget if isinstance(inner, property) else getattr(value, name, None)
        is_ours = str(getattr(function, "__module__", "")).startswith("splatkit")
        if is_ours and inspect.isroutine(function) and name in _named_in_the_manual():
            yield name, inner if isinstance(inner, property) else function


@functools.cache
def _named_in_the_manual() -> set[str]:
    texts = [path.read_text("utf-8") for path in FOLDER.parent.rglob("*.md")]
    written = "\n".join(text for text in texts if not text.startswith(NOTICE))
    code = " ".join(re.findall(r"```python.*?```|`[^`\n]+`", written, re.S))
    return {"__call__", *re.findall(r"[.`]([a-z]\w*)", code)}


def _entry(name: str, value: Any) -> Iterator[str]:
    if callable(value):
        yield f"```text\n{_signature(name, value)}\n```"
    yield _as_markdown(inspect.getdoc(value) or "")
    for base in filter(_is_data, value.__mro__[1:]) if inspect.isclass(value) else ():
        yield _as_markdown("".join((inspect.getdoc(base) or "").partition("Attributes:")[1:]))


def _as_markdown(docstring: str) -> str:
    """The items under Args and Attributes become a list."""
    text = re.sub(r"^(Args|Attributes):\n", "\n", _as_text(docstring), flags=re.M)
    text = re.sub(r"^    ([\w, ]+):", r"- `\1`:", re.sub(r"\n {8,}", " ", text), flags=re.M)
    return re.sub(r"\n{3,}", "\n\n", re.sub(r"^    ", "\n", text, flags=re.M)).strip()


def _is_data(base: type) -> bool:
    return "__dataclass_fields__" in vars(base)


def _signature(name: str, value: Any) -> str:
    if inspect.isclass(value) and issubclass(value, Exception):
        value = value.__init__
    overloads = typing.get_overloads(value) if inspect.isfunction(value) else []
    signature, parts = inspect.signature(overloads[0] if overloads else value), []
    for each in signature.parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        if each.name != "self" and not each.name.startswith("_"):
            default = "" if each.default is each.empty else f" = {_default(each.default)}"
            bare = str(each.replace(annotation=each.empty, default=each.empty))
            parts.append(bare + _annotation(": ", each.annotation) + default)
    result = "" if inspect.isclass(value) else _annotation(" -> ", signature.return_annotation)
    line = f"{name}({', '.join(parts)}){result}"
    return line if len(line) < 90 else f"{name}(\n    " + ",\n    ".join(parts) + f",\n){result}"


def _annotation(before: str, annotation: Any) -> str:
    if annotation is inspect.Signature.empty:
        return ""
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return before + re.sub(r"~|\b(?:[a-z_]+\.)+(?=[A-Za-z])", "", text)


def _default(value: Any) -> str:
    return "..." if "<" in repr(value) or len(repr(value)) > 40 else repr(value)


if __name__ == "__main__":
    for file_name, page in pages().items():
        (FOLDER / file_name).write_text(page, "utf-8", newline="\n")

"""A model's mode, offset, background and seen photos, as lines of text that formats can carry."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from splatkit.core.errors import log
from splatkit.core.gaussians import Gaussians
from splatkit.core.ply_file import parse_number
from splatkit.core.seen import Seen

_ANTIALIASED = re.compile(
    r"splatrendermode\W*mip|(postshot\.)?anti_?alias(ed|ing)\W*(1|true)", re.IGNORECASE
)
_VECTOR = re.compile(r"(offset|background)\s*:\s*(.*)", re.IGNORECASE)
SEEN = "Seen: "


def to_comments(model: Gaussians) -> list[str]:
    return drawing_comments(model) + [SEEN + line for line in model.seen.for_sharing().to_lines()]


def drawing_comments(model: Gaussians) -> list[str]:
    """Nothing for default values, so that the strictest importers see the header they expect."""
    comments = ["SplatRenderMode: mip"] if model.antialiased else []
    for name, vector in (("Offset", model.offset), ("Background", model.background)):
        if any(vector):
            comments.append(f"{name}: {' '.join(repr(float(value)) for value in vector)}")
    return comments


def from_comments(path: Path, comments: Iterable[str]) -> dict[str, Any]:
    """The keyword arguments of Gaussians that `comments` set."""
    attributes: dict[str, Any] = {}
    seen = []
    for comment in comments:
        if comment.startswith(SEEN):
            seen.append(comment.removeprefix(SEEN))
        elif _ANTIALIASED.fullmatch(comment):
            attributes["antialiased"] = True
        elif match := _VECTOR.fullmatch(comment):
            try:
                vector = tuple(parse_number(word.rstrip(",")) for word in match[2].split())
            except ValueError:
                vector = ()
            if len(vector) == 3 and all(map(math.isfinite, vector)):
                attributes[match[1].lower()] = vector
            else:
                log.warning("%s: the comment %r is not three numbers; ignored", path, comment)
    try:
        return attributes | {"seen": Seen.from_lines(seen)}
    except ValueError:
        log.warning("%s: its record of the photos that it trained on is damaged; ignored", path)
        return attributes

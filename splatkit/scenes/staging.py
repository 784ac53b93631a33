"""Writing a capture's folder so that half of one never passes for the whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from splatkit.core.errors import InputError
from splatkit.core.files import WriteError, move, partial_path
from splatkit.scenes.finder import is_photo

_STAGING = ".partial-"


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Yield a hidden folder whose contents become `out` only when the block succeeds."""
    try:
        existed = out.exists()
        if existed and not (out.is_dir() and all(_is_leftover(entry) for entry in out.iterdir())):
            raise InputError(out, "exists and is not an empty folder", "Choose a new folder")
        # A folder that is already there may be a mount point or a shell's current one: keep it.
        with partial_path(out if existed else out.parent) as staging:
            staging.mkdir()
            yield staging
            if existed:
                for entry in sorted(staging.iterdir(), key=_holds_photos):
                    move(entry, out / entry.name)
            else:
                move(staging, out)
    except OSError as error:
        raise WriteError(out, error) from error


def _is_leftover(entry: Path) -> bool:
    return entry.name.startswith(_STAGING)


def _holds_photos(entry: Path) -> bool:
    # These move last, since photos without their poses would pass for a whole capture.
    return entry.name != "masks" and any(is_photo(path.name) for path in entry.rglob("*"))

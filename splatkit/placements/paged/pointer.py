"""The small file that ties a run folder to its store, and tells the folder from a copy of it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from splatkit.core.errors import InputError
from splatkit.core.files import move
from splatkit.formats.tensor_file import read_tensor_file, write_tensor_file
from splatkit.placements.paged.store import facts_of, holding, run_of

_KIND, _VERSION = "checkpoint of an --offload run", 1
_PENDING = ".pending"


@dataclass(frozen=True)
class Pointer:
    """The fields after `store` may be missing from a file.

    Attributes:
        run: see `Description`.
        asked: the run's --offload. A copy of a run keeps that, and gets a `store` of its own.
        home, inode: of the run folder. Moving it keeps the inode, and copying it does not.
        commit: the store's, when this was written.
    """

    run: str
    store: Path
    asked: Path
    home: Path | None = None
    inode: int | None = None
    commit: str | None = None

    @classmethod
    def of(cls, run: str, store: Path, asked: Path, home: Path) -> Pointer:
        return cls(run, store, asked, home.resolve(), home.stat().st_ino)

    @classmethod
    def read(cls, path: Path) -> Pointer:
        stored = read_tensor_file(path, _KIND, _VERSION)[1]
        store, home = stored["store"], stored.get("home")
        paths = Path(store), Path(stored.get("asked", store)), Path(home) if home else None
        return cls(stored["run"], *paths, stored.get("inode"), stored.get("commit"))

    @classmethod
    def latest(cls, path: Path, home: Path) -> Pointer | None:
        """The one at `path`, or the next if a kill came between its commit and its renaming."""
        with suppress(InputError):
            pending = cls.read(path.with_suffix(_PENDING))
            if pending.is_current(pending.store_from(home)):
                return pending
        with suppress(InputError):
            return cls.read(path)
        return None

    def write(self, path: Path) -> None:
        stored = {name: str(v) if isinstance(v, Path) else v for name, v in vars(self).items()}
        write_tensor_file(path, _KIND, _VERSION, {}, stored)

    @contextmanager
    def around_commit(self, path: Path, commit: str) -> Iterator[None]:
        pending = path.with_suffix(_PENDING)
        replace(self, commit=commit).write(pending)
        yield
        move(pending, path)

    def store_from(self, home: Path) -> Path:
        """The store, for a run folder that is now at `home`. It may have been taken along."""
        home = home.resolve()
        # Where the folder's own place is not recorded, a store within it is still found.
        beside = os.path.relpath(self.store.resolve(), self.home or self.store.resolve().parent)
        along = Path(os.path.normpath(home / beside))
        return along if run_of(holding(along, self.run)) == self.run else self.store

    def is_current(self, store: Path) -> bool:
        facts = facts_of(holding(store, self.run))
        return facts.get("run") == self.run and self.commit in (None, facts.get("commit"))

    def is_original(self, home: Path) -> bool:
        return self.inode == home.stat().st_ino

    def store_for(self, home: Path, asked: Path) -> tuple[Path, bool]:
        """The store that --offload `asked` means, and whether the run at `home` may change it."""
        home, is_given = home.resolve(), asked.resolve() != self.asked.resolve()
        store = asked if is_given else self.store_from(home)
        if self.is_original(home) or store.resolve().is_relative_to(home):
            return store, True
        if store.resolve() == self.store.resolve():
            return store, False
        if not is_given:
            # It came along. Then the folder that holds both was copied, if the names still agree.
            return store, self.home is not None and self.home.name == home.name
        # A copy of the store, unless the original run is still there and has lost its own.
        original = self.home is not None and self.home.is_dir() and self.is_original(self.home)
        return store, self.store.exists() or not original

    def check_current(self, home: Path, store: Path) -> None:
        """Refuse a store that another folder of the same run has trained further."""
        is_own = self.is_original(home) and store.resolve() == self.store_from(home).resolve()
        if (
            not is_own
            and run_of(holding(store, self.run)) == self.run
            and not self.is_current(store)
        ):
            cause = f"is a copy of a run whose store, {store}, has since changed"
            remedy = "Use the run that trained it, or pass the store itself as the model or --init"
            raise InputError(home, cause, remedy)

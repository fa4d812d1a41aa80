"""A copy-on-write view of the file system.

A table says where the content of a path is kept: in the scratch folder, at another real path (after a rename or a
copy, which therefore cost nothing) or nowhere. A path without an entry is looked up where its parent is kept.
"""

import errno
import os
import posix
import shutil
import stat
import threading
import uuid
from pathlib import Path
from typing import NamedTuple

from dryfit.guard.caches import cache_folders, is_inside, is_system_path
from dryfit.guard.held import HeldBack
from dryfit.guard.journal import Journal

LARGEST_COPY = 1 << 30
PARTIAL_COPY = 64 << 20
MOST_LINKS = 40


class Place(NamedTuple):
    path: str  # as the script sees it: absolute, with links followed
    kept: str  # where the content is, or would be

    def mode(self) -> int:
        """The kind and permissions, or 0 where there is nothing."""
        try:
            return posix.lstat(self.kept).st_mode
        except OSError:
            return 0


def failure(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


class Overlay:
    """Calls `posix` throughout, whose functions stay the real ones while those of `os` are redirected."""

    def __init__(self, scratch: Path, held: HeldBack) -> None:
        self.scratch, self.held = os.path.realpath(scratch), held
        self.folder: str | None = None  # the working directory, after the script has changed it
        self.released_threads: set[int | None] = set()  # these reach the real files again
        self._nowhere = f"{self.scratch}/nowhere/nothing"
        self._table: dict[str, dict[str, str]] = {}  # folder -> name -> where it is kept
        self._journal = Journal(
            posix.open(f"{self.scratch}/files.log", os.O_RDWR | os.O_CREAT | os.O_APPEND), self._apply
        )

    def _apply(self, path: str, kept: str, entries_from: str | None) -> None:
        moved = {}
        if entries_from:
            inside = [folder for folder in self._table if is_inside(folder, entries_from)]
            moved = {path + folder[len(entries_from) :]: self._table.pop(folder) for folder in inside}
        for folder in [folder for folder in self._table if is_inside(folder, path)]:
            del self._table[folder]
        self._table.update(moved)
        parent, name = os.path.split(path)
        self._table.setdefault(parent, {})[name] = kept

    def _point(self, path: str, kept: str, entries_from: str | None = None) -> None:
        self._journal.append(path, kept, entries_from)

    def applies(self) -> bool:
        return not self.released_threads or threading.get_ident() not in self.released_threads

    def is_untouched(self) -> bool:
        self._journal.catch_up()
        return not self._table

    def locate(self, path: str, follow: bool = True) -> Place:
        self._journal.catch_up()
        if not path:
            return Place(path, self._nowhere)
        if not path.startswith("/"):
            path = f"{self.folder or posix.getcwd()}/{path}"
        trail, pending, links = [Place("/", "/")], path.split("/")[::-1], 0
        while pending:
            name, parent = pending.pop(), trail[-1]
            if name in ("", "."):
                continue
            if name == "..":
                trail = trail[:-1] or trail
                continue
            kept = self._table.get(parent.path, {}).get(name) or f"{parent.kept.rstrip('/')}/{name}"
            place = Place(f"{parent.path.rstrip('/')}/{name}", kept)
            if is_system_path(place.path):
                rest = "/".join([place.path, *pending[::-1]])
                return Place(rest, rest)
            if (pending or follow) and stat.S_ISLNK(place.mode()):
                if (links := links + 1) > MOST_LINKS:
                    raise failure(errno.ELOOP, path)
                target = posix.readlink(kept)
                pending += target.split("/")[::-1]
                trail = trail[:1] if target.startswith("/") else trail
            else:
                trail.append(place)
        return trail[-1]

    def names(self, folder: Place) -> list[str]:
        changed = dict(self._table.get(folder.path, {}))
        unchanged = [name for name in posix.listdir(folder.kept) if name not in changed]
        return unchanged + [name for name, kept in changed.items() if kept != self._nowhere]

    def has_changes_in(self, folder: Place) -> bool:
        return any(is_inside(changed, folder.path) for changed in list(self._table))

    def is_free(self, kept: str) -> bool:
        """Whether this real path may be changed for real."""
        if kept == self._nowhere:
            return False
        if is_inside(kept, self.scratch) or is_system_path(kept) or "/__pycache__/" in f"{kept}/":
            return True
        return any(is_inside(kept, folder) for folder in cache_folders())

    def _note(self, what: str, place: Place) -> None:
        if not self.is_free(place.path):
            what = "overwrite" if what == "write" and place.mode() and not self.is_free(place.kept) else what
            self.held.add(what, place.path)

    def _new_slot(self, path: str) -> str:
        folder = f"{self.scratch}/{uuid.uuid4().hex[:12]}"
        posix.mkdir(folder)
        return f"{folder}/{os.path.basename(path)}"  # libraries pick formats by the name

    def _require_parent(self, place: Place) -> None:
        mode = self.locate(os.path.dirname(place.path)).mode()
        if not stat.S_ISDIR(mode):
            raise failure(errno.ENOTDIR if mode else errno.ENOENT, place.path)

    def for_writing(self, place: Place, what: str, keep_content: bool, create: bool = True) -> str:
        """The real path to open in place of this one."""
        mode = place.mode()
        if mode and not stat.S_ISREG(mode):
            return place.kept  # a pipe or a device works as usual, and a folder fails as usual
        if not mode:
            if not create:
                raise failure(errno.ENOENT, place.path)
            self._require_parent(place)
        self._note(what, place)
        if self.is_free(place.kept):
            return place.kept
        slot = self._new_slot(place.path)
        if mode:
            self._copy(place, slot, keep_content)
        self._point(place.path, slot)
        return slot

    def _copy(self, place: Place, slot: str, keep_content: bool) -> None:
        status = posix.stat(place.kept)
        size = wanted = status.st_size if keep_content else 0
        if size > LARGEST_COPY:
            wanted = PARTIAL_COPY
            self.held.add(f"change to a huge file (it reads as zeros past {PARTIAL_COPY >> 20} MiB)", place.path)
        with open(posix.open(slot, os.O_WRONLY | os.O_CREAT, stat.S_IMODE(status.st_mode) | 0o600), "wb") as copy:
            if wanted:
                with open(posix.open(place.kept, os.O_RDONLY), "rb") as source:
                    while copy.tell() < wanted and (block := source.read(shutil.COPY_BUFSIZE)):  # type: ignore[attr-defined]
                        copy.write(block)
            copy.truncate(size)

    def for_creating(self, place: Place, what: str) -> str:
        """The real path at which to make a folder, a link or a file that must not exist yet."""
        if place.mode():
            raise failure(errno.EEXIST, place.path)
        if place.kept == place.path and any(is_inside(folder, place.path) for folder in cache_folders()):
            return place.kept  # on the way to a cache
        return self.for_writing(place, what, keep_content=False)

    def for_filling(self, folder: Place) -> str:
        """A folder for native code to write into. A real one is hidden behind an empty one."""
        self._note("write", folder)
        if self.is_free(folder.kept):
            return folder.kept
        posix.mkdir(slot := self._new_slot(folder.path))
        self._point(folder.path, slot)
        return slot

    def share(self, source: Place, target: Place, what: str) -> None:
        """Show a protected file's content at another path too, without copying it."""
        self._require_parent(target)
        self._note(what, target)
        self._point(target.path, source.kept)

    def supply(self, path: str, content: bytes) -> None:
        """Show a file to this run alone, even inside a cache."""
        slot = self._new_slot(path)
        Path(slot).write_bytes(content)
        self._point(self.locate(path, follow=False).path, slot)

    def remove(self, place: Place, folder: bool) -> None:
        self._check_replaceable(place, folder)
        self._note("delete", place)
        if self.is_free(place.kept) and not self.has_changes_in(place):
            (posix.rmdir if folder else posix.unlink)(place.kept)
            self._forget(place)
        else:
            self._point(place.path, self._nowhere)

    def _check_replaceable(self, place: Place, folder: bool) -> None:
        mode = place.mode()
        if not mode:
            raise failure(errno.ENOENT, place.path)
        if stat.S_ISDIR(mode) != folder:
            raise failure(errno.ENOTDIR if folder else errno.EISDIR, place.path)
        if folder and self.names(place):
            raise failure(errno.ENOTEMPTY, place.path)

    def rename(self, source: Place, target: Place) -> None:
        mode = source.mode()
        if not mode:
            raise failure(errno.ENOENT, source.path)
        self._require_parent(target)
        if source.path == target.path:
            return
        if is_inside(target.path, source.path):
            raise failure(errno.EINVAL, source.path)
        if target.mode():
            self._check_replaceable(target, stat.S_ISDIR(mode))
        self._note("rename", source)
        self._note("write", target)
        if not self.is_free(source.kept):
            self._point(target.path, source.kept, entries_from=source.path)
            self._point(source.path, self._nowhere)
            return
        # An entry never points into another entry's folder, which may itself be moved.
        in_place = self.is_free(target.kept) and not self.has_changes_in(target) and not self.has_changes_in(source)
        kept = target.kept if in_place else self._new_slot(target.path)
        posix.rename(source.kept, kept)
        if not in_place:
            self._point(target.path, kept, entries_from=source.path)
        self._forget(source)

    def _forget(self, gone: Place) -> None:
        parent, name = os.path.split(gone.path)
        if name in self._table.get(parent, {}):
            self._point(gone.path, self._nowhere)

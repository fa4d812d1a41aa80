"""Keeps a dry run from changing anything outside itself. It protects against accidents, and is no sandbox."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

from dryfit.guard.file_calls import redirect_file_calls
from dryfit.guard.held import HeldBack
from dryfit.guard.native_calls import redirect_native_calls
from dryfit.guard.overlay import Overlay
from dryfit.guard.processes import list_processes
from dryfit.guard.services import switch_off_services
from dryfit.patching import Patches

_overlays: list[Overlay] = []


@contextlib.contextmanager
def hold_side_effects(scratch: Path) -> Iterator[HeldBack]:
    """Inside the block, changes to files go to `scratch`, and trackers and uploads are off.

    Threads that the script leaves running, such as one that saves a checkpoint, stay guarded after the block.
    """
    scratch.mkdir(parents=True, exist_ok=True)
    held = HeldBack(scratch / "held.log")
    overlay, patches = Overlay(scratch, held), Patches()
    _overlays.append(overlay)
    older_threads = set(threading.enumerate())
    try:
        redirect_file_calls(patches, overlay)
        redirect_native_calls(patches, overlay)
        switch_off_services(patches, held)
        list_processes(patches, held)
        patches.spread()
        yield held
    finally:
        if set(threading.enumerate()) <= older_threads:
            patches.undo()
            _overlays.pop()
        else:
            overlay.released_threads = {threading.get_ident(), *(thread.ident for thread in older_threads)}


def current_overlay() -> Overlay:
    return _overlays[-1]

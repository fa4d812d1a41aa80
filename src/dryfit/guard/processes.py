"""Lists the programs that a script starts. The guard lives in this interpreter, so it does not reach them."""

import multiprocessing.context
import os
import shlex
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from dryfit.guard.held import HeldBack
from dryfit.patching import Patches

UNGUARDED = "subprocess (ran for real, not guarded)"
# Python's and PyTorch's own look-ups of system libraries and of the processor.
PROBES = {"ldconfig", "uname", "lscpu"}


def list_processes(patches: Patches, held: HeldBack) -> None:
    def note(command: Any) -> None:
        if isinstance(command, str | bytes | os.PathLike):
            text = os.fsdecode(command)
        else:
            text = shlex.join(os.fsdecode(word) for word in command)
        if os.path.basename(text.partition(" ")[0]) not in PROBES:
            held.add(UNGUARDED, text[:200])

    def popen(original: Callable[..., Any], process: Any, args: Any, *rest: Any, **kwargs: Any) -> None:
        original(process, args, *rest, **kwargs)
        note(args)

    def start(original: Callable[..., Any], command: Any, *args: Any, **kwargs: Any) -> Any:
        if sys._getframe(2).f_globals.get("__name__") != "subprocess":
            note(command)
        return original(command, *args, **kwargs)

    def start_interpreter(original: Callable[..., Any], process: Any) -> Any:
        note("multiprocessing, in a new interpreter")
        return original(process)

    patches.wrap(subprocess.Popen, "__init__", popen)
    for name in ("system", "posix_spawn", "posix_spawnp", "execv", "execve"):
        patches.wrap(os, name, start)
    for kind in (multiprocessing.context.SpawnProcess, multiprocessing.context.ForkServerProcess):
        patches.wrap(kind, "_Popen", start_interpreter)

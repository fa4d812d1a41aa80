"""Progress on standard error, and a clean end when the command is told to stop."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_RANKS_SHOWN = 4
_LOG_SECONDS = 5


@contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """Treat SIGTERM and SIGHUP like Ctrl-C, so that processes are stopped and scratch folders removed."""
    names = [name for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    numbers = [getattr(signal, name) for name in names] if threading.current_thread() is threading.main_thread() else []
    # A signal that is ignored, as under nohup, stays ignored.
    previous: dict[int, Any] = {
        number: signal.signal(number, signal.default_int_handler)
        for number in numbers
        if signal.getsignal(number) is signal.SIG_DFL
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def rank_progress(title: str) -> Iterator[Callable[[int, str], None]]:
    """Yields ``on_progress(rank, text)``: one live line on a terminal, plain lines in a log."""
    if not sys.stderr.isatty():
        print(title, file=sys.stderr, flush=True)
        due = time.monotonic() + _LOG_SECONDS

        def log(rank: int, text: str) -> None:
            nonlocal due
            if time.monotonic() >= due:
                due = time.monotonic() + _LOG_SECONDS
                print(f"rank {rank}: {text}", file=sys.stderr, flush=True)

        yield log
        return

    from rich.console import Console
    from rich.text import Text

    latest: dict[int, str] = {}
    with Console(stderr=True).status(Text(title)) as status:

        def show(rank: int, text: str) -> None:
            latest.pop(rank, None)
            latest[rank] = text
            recent = sorted(list(latest.items())[-_RANKS_SHOWN:])
            line = "; ".join(f"rank {number}: {state}" for number, state in recent)
            status.update(Text(f"{title}  {line}", no_wrap=True, overflow="ellipsis"))

        yield show


@contextmanager
def search_progress() -> Iterator[Callable[[int, int, int], None]]:
    """Yields ``on_progress(finished, started, fitting)``: a bar on a terminal, plain lines in a log."""
    if not sys.stderr.isatty():
        yield lambda finished, started, fitting: print(
            f"Simulated {finished} of {started} candidates; {fitting} fit", file=sys.stderr, flush=True
        )
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), "Simulating candidates", BarColumn(), MofNCompleteColumn(), "{task.description}")
    with Progress(*columns, TimeElapsedColumn(), console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda finished, started, fitting: bar.update(
            task, completed=finished, total=started, description=f"{fitting} fit"
        )

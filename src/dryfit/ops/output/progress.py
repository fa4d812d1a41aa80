"""A sweep's progress, on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LINES_IN_A_LOG = 20


@contextmanager
def progress_bar(shown: bool) -> Iterator[Callable[[int, int, str], None]]:
    """One line that is redrawn on a terminal, and a few lines in a log. It has no thread, since the sweep forks."""
    terminal = sys.stderr.isatty()

    def report(done: int, total: int, name: str) -> None:
        if shown and terminal:
            print(f"\r\033[Kaudited {done} of {total}: {name[:50]}", end="", file=sys.stderr, flush=True)
        elif shown and (done == total or done % max(1, total // _LINES_IN_A_LOG) == 0):
            print(f"audited {done} of {total}: {name}", file=sys.stderr, flush=True)

    try:
        yield report
    finally:
        if shown and terminal:
            print("\r\033[K", end="", file=sys.stderr, flush=True)

"""The list of what a dry run held back."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

from dryfit.guard.journal import Journal

MOST_ENTRIES = 200
_LESSER = {"write": 1, "append": 1, "link": 1, "create": 2}


class HeldBack:
    def __init__(self, log: Path) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()
        descriptor = os.open(log, os.O_RDWR | os.O_CREAT | os.O_APPEND)
        self._journal = Journal(descriptor, lambda what, path: self._counts.update([(what, path)]))

    def add(self, what: str, path: str) -> None:
        self._journal.append(what, path)

    def entries(self) -> list[dict[str, Any]]:
        """What would have done harm comes first. Of a very long list, the tail is summed up under its common prefix."""
        self._journal.catch_up()
        counts = sorted(self._counts.items(), key=lambda item: _LESSER.get(item[0][0], 0))
        listed = [{"what": what, "path": path, "count": count} for (what, path), count in counts[:MOST_ENTRIES]]
        tails: dict[str, dict[str, int]] = {}
        for (what, path), count in counts[MOST_ENTRIES:]:
            tails.setdefault(what, {})[path] = count
        for what, paths in tails.items():
            path = os.path.commonprefix(list(paths)) + ("*" if len(paths) > 1 else "")  # noqa: RUF071
            listed.append({"what": what, "path": path, "count": sum(paths.values())})
        return listed

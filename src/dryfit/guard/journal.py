"""An append-only log that a rank shares with the processes it forks, such as DataLoader workers."""

import json
import os
import threading
from collections.abc import Callable
from typing import Any


class Journal:
    """Every process hands every record to its `apply`, in the same order."""

    def __init__(self, descriptor: int, apply: Callable[..., None]) -> None:
        self._descriptor, self._apply = descriptor, apply
        self._offset = 0
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()

    def append(self, *record: Any) -> None:
        os.write(self._descriptor, json.dumps(record).encode() + b"\n")
        self.catch_up()

    def catch_up(self) -> None:
        with self._lock:
            unread = os.fstat(self._descriptor).st_size - self._offset
            if unread:
                for line in os.pread(self._descriptor, unread, self._offset).split(b"\n")[:-1]:
                    self._offset += len(line) + 1
                    self._apply(*json.loads(line))

"""A rank's connection to the supervisor, and through it to the other ranks."""

import os
import threading
from multiprocessing.connection import Connection
from typing import Any


class Link:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._suggested: set[int] = set()

    @property
    def is_own_process(self) -> bool:
        """False in a data loader's worker, which inherits the connection."""
        return os.getpid() == self._pid

    def tell(self, *message: Any) -> None:
        if self.is_own_process:
            with self._lock:
                try:
                    self._connection.send(message)
                except OSError:
                    os._exit(1)  # Nobody wants the result any more.

    def ask(self, *message: Any) -> Any:
        if not self.is_own_process:
            return None
        with self._lock:
            self.tell(*message)
            try:
                return self._connection.recv()
            except (EOFError, OSError):
                os._exit(1)

    def post(self, key: str, message: bytes) -> None:
        self.tell("post", key, message)

    def fetch(self, rank: int, key: str) -> bytes | None:
        return self.ask("fetch", rank, key)

    def suggest(self, rank: int, reason: str) -> None:
        if rank not in self._suggested:
            self._suggested.add(rank)
            self.tell("suggest", rank)

    def progress(self, text: str) -> None:
        self.tell("progress", text)
        # A rank that runs only to send a message rests here until another is asked of it.
        self.ask("may go on")

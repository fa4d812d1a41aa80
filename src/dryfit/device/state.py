"""What the simulated device knows about the rank that this process plays.

A backend cannot be unregistered from PyTorch, so there is one simulation per process and it is a module global.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from dryfit.trace import Recorder

if TYPE_CHECKING:
    from dryfit.job import Job


class Peers(Protocol):
    """The way to the other ranks, which run in processes of their own."""

    def post(self, key: str, message: bytes) -> None: ...

    def fetch(self, rank: int, key: str) -> bytes | None:
        """What ``rank`` posted under ``key``, or None if it never will."""

    def suggest(self, rank: int, reason: str) -> None:
        """Name a rank whose memory differs from this one's."""

    def progress(self, text: str) -> None: ...


class Simulation:
    job: Job
    peers: Peers
    stop: Callable[[], None]

    def __init__(self) -> None:
        self.kind = "cuda"
        self.spec: Any = None
        self.recorder = Recorder("", None)
        self.rank = 0
        self.world_size = 1
        self.device_index = 0
        self.device_chosen = False
        self.stack_depth = 64
        self.stream = 0
        self.step = 0
        self.phase = "setup"
        self.module = ""
        self.module_calls = 0
        self.in_backward = False
        self.communicators = 0
        self.memory_fraction = 1.0
        self.before_first_allocation: list[Callable[[], None]] = []

    @property
    def device_count(self) -> int:
        return min(self.world_size, self.spec.devices_per_node)

    def capacity_bytes(self) -> int:
        """What the context and the communicators leave to the allocator."""
        return self.spec.memory_bytes - self.job.overhead(self.communicators)[0]

    def add_communicator(self) -> None:
        self.communicators += 1
        self.recorder.set_capacity(self.capacity_bytes())


class _Native(threading.local):
    """While entered, host operators run PyTorch's own kernels and nothing is recorded."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *error: object) -> None:
        self.depth -= 1


sim = Simulation()
native = _Native()

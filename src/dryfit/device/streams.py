"""Streams and events. Nothing runs, so they only decide which pool serves a request and when a delayed free ends."""

import itertools
from collections import deque
from typing import Any

import torch

from dryfit.device.callsite import assume
from dryfit.device.state import sim
from dryfit.device.storage import block_of, settle
from dryfit.device.timeline import follow_backward, note_scope

# For each stream, the point in the trace that it is known to have passed.
Clock = dict[int, int]

# The driver blocks the host once about this many launches are waiting, which bounds how far it runs ahead.
LAUNCH_QUEUE = 1024
_POOL_SIZE = 32  # PyTorch hands out this many streams per priority, and then the same ones again.
_next_in_pool = {False: itertools.count(), True: itertools.count()}
_waited_for: dict[int, Clock] = {}
_launches: deque[int] = deque()
_delays_frees = False


def _clock(stream: int) -> Clock:
    settle()
    return {**_waited_for.get(stream, {}), stream: sim.recorder.now}


def _reach(clock: Clock) -> None:
    for stream, ticket in clock.items():
        sim.recorder.complete(stream, ticket)


def synchronize_current() -> None:
    if _delays_frees:
        _reach(_clock(sim.stream))


def synchronize(device: Any = None) -> None:
    settle()
    sim.recorder.complete()


def note_launch() -> None:
    if _delays_frees:
        _launches.append(sim.recorder.now)
        if len(_launches) > LAUNCH_QUEUE:
            sim.recorder.complete(None, _launches.popleft())


def record_stream(tensor: torch.Tensor, stream: "Stream") -> None:
    global _delays_frees
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        tensor = getattr(tensor, "_local_tensor", tensor)
    block = block_of(tensor)
    if block is None or block.allocation is None or block.on_host:
        return
    if not _delays_frees:
        _delays_frees = True
        assume(
            "record_stream makes reuse depend on timing: a block is held until the host waits for that stream, "
            f"or for {LAUNCH_QUEUE} further kernel launches"
        )
    sim.recorder.record_stream(block.allocation, stream.stream_id)


class _OnDevice:
    @property
    def device(self) -> torch.device:
        return torch.device(sim.kind, sim.device_index)

    @property
    def device_index(self) -> int:
        return sim.device_index

    def query(self) -> bool:
        """Work is done whenever the host asks."""
        self.synchronize()
        return True

    def synchronize(self) -> None:
        raise NotImplementedError


class Stream(_OnDevice):
    def __init__(self, device: Any = None, priority: int = 0, *, stream_id: int | None = None, **_: Any) -> None:
        high = priority < 0
        self.priority = priority
        self.stream_id = (
            1 + high * _POOL_SIZE + next(_next_in_pool[high]) % _POOL_SIZE if stream_id is None else stream_id
        )
        self._outer: list[Stream] = []

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    npu_stream = native_handle = cuda_stream

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def wait_event(self, event: "Event") -> None:
        known = _waited_for.setdefault(self.stream_id, {})
        for stream, ticket in event.clock.items():
            known[stream] = max(ticket, known.get(stream, 0))

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        _reach(_clock(self.stream_id))

    def is_capturing(self) -> bool:
        return False

    def __enter__(self) -> "Stream":
        self._outer.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *error: object) -> None:
        set_stream(self._outer.pop())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.stream_id == self.stream_id

    def __hash__(self) -> int:
        return self.stream_id

    def __repr__(self) -> str:
        return f"<torch.{sim.kind}.Stream device={self.device} {sim.kind}_stream={self.stream_id:#x}>"


class Event(_OnDevice):
    def __init__(self, *_: Any, **__: Any) -> None:
        self.clock: Clock = {}

    def record(self, stream: Stream | None = None) -> None:
        self.clock = _clock((stream or current_stream()).stream_id)

    def wait(self, stream: Stream | None = None) -> None:
        (stream or current_stream()).wait_event(self)

    def synchronize(self) -> None:
        _reach(self.clock)

    def elapsed_time(self, end_event: "Event") -> float:
        assume("time is not simulated: elapsed_time gave 1 ms")
        return 1.0


class StreamContext:
    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        if self.stream is not None:
            self.stream.__enter__()

    def __exit__(self, *error: object) -> None:
        if self.stream is not None:
            self.stream.__exit__()


def current_stream(device: Any = None) -> Stream:
    if sim.in_backward:
        follow_backward()
    return Stream(stream_id=sim.stream)


def default_stream(device: Any = None) -> Stream:
    return Stream(stream_id=0)


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        if sim.in_backward:
            follow_backward()
        sim.stream = stream.stream_id
        note_scope()

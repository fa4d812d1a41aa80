"""Decides which ranks of one simulation run, and carries the few messages that they really exchange."""

import contextlib
import os
import signal
import tempfile
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, cast

from dryfit.errors import InputError, SimulationError
from dryfit.job import Job

MAX_FOUND_RANKS = 64
MAX_ALIVE = 40  # Each may take several hundred MiB.


@dataclass
class Process:
    rank: int
    connection: Connection
    pid: int | None = None
    needs: tuple[int, str] | None = None
    paused: bool = False  # It runs only for others' sake, and none of them waits for it.

    @property
    def running(self) -> bool:
        return self.needs is None and not self.paused


class Supervisor:
    def __init__(
        self,
        job: Job,
        fork: Callable[[dict[str, Any]], Connection],
        staging: Path,
        cores: int,
        on_progress: Callable[[int, str], None] | None,
    ) -> None:
        self.job, self.fork, self.staging, self.cores, self.on_progress = job, fork, staging, cores, on_progress
        self.wanted = list(job.first_ranks())
        self.queue = deque(self.wanted)
        self.alive: dict[int, Process] = {}
        self.ended: set[int] = set()
        self.mail: dict[tuple[int, str], bytes] = {}
        self.launch_id = uuid.uuid4().hex
        self.scratch = ""

    def run(self) -> list[Path]:
        with tempfile.TemporaryDirectory(prefix="df", ignore_cleanup_errors=True) as self.scratch:
            try:
                while not self.ended.issuperset(self.wanted):
                    self._schedule()
                    processes = {process.connection: process for process in self.alive.values()}
                    for connection in wait(list(processes)):
                        self._receive(processes[cast(Connection, connection)])
            finally:
                for process in list(self.alive.values()):
                    self._kill(process)
        return [self._snapshot_path(rank) for rank in sorted(self.wanted)]

    def _snapshot_path(self, rank: int) -> Path:
        return self.staging / f"rank_{rank}" / "memory.pickle"

    def _start(self, rank: int) -> None:
        if rank in self.queue:
            self.queue.remove(rank)
        self._progress(rank, "starting")
        request = {"rank": rank, "launch_id": self.launch_id, "scratch": f"{self.scratch}/{rank}"}
        self.alive[rank] = Process(rank, self.fork(request))

    def _kill(self, process: Process) -> None:
        if process.pid is not None:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
        process.connection.close()  # A rank that has not started yet finds this closed, and leaves.
        del self.alive[process.rank]

    def _schedule(self) -> None:
        self._deliver()
        while self.queue and len(self.alive) < MAX_ALIVE and self._running() < self.cores:
            self._start(self.queue[0])
        if self.alive and not self._running():
            # Every rank waits for another, so one of them has to guess.
            self._answer(next(process for process in self.alive.values() if process.needs), None)

    def _running(self) -> int:
        return sum(process.running for process in self.alive.values())

    def _deliver(self) -> None:
        for process in list(self.alive.values()):
            if process.needs is None:
                continue
            sender = process.needs[0]
            if process.needs in self.mail or sender in self.ended:
                self._answer(process, self.mail.get(process.needs))
            elif sender not in self.alive:
                if len(self.alive) < MAX_ALIVE and sender < self.job.dry_run.virtual_world_size:
                    self._start(sender)
                else:
                    self._answer(process, None)
        awaited = {process.needs[0] for process in self.alive.values() if process.needs}
        for process in self.alive.values():
            if process.paused and (process.rank in awaited or process.rank in self.wanted):
                process.paused = False
                self._send(process, None)

    def _answer(self, process: Process, message: bytes | None) -> None:
        process.needs = None
        self._send(process, message)

    def _send(self, process: Process, answer: Any) -> None:
        with contextlib.suppress(OSError):  # It has died, which its next message will tell.
            process.connection.send(answer)

    def _receive(self, process: Process) -> None:
        try:
            kind, *details = process.connection.recv()
        except (EOFError, OSError):
            kind, details = "failed", [False, "The simulation's process ended early; its message is above."]
        rank = process.rank
        if kind == "started":
            process.pid = details[0]
        elif kind == "progress":
            self._progress(rank, details[0])
        elif kind == "post":
            self.mail[rank, details[0]] = details[1]
        elif kind == "may go on":
            process.paused = True
        elif kind == "fetch":
            process.needs = details[0], details[1]
        elif kind == "suggest":
            self._consider(details[0])
        elif kind == "ready to save":
            self._send(process, self._snapshot_path(rank) if rank in self.wanted else None)
        else:
            self._kill(process)
            self.ended.add(rank)
            if kind == "done":
                self._progress(rank, "done")
            elif rank in self.wanted:
                bad_input, text = details
                raise InputError(text) if bad_input else SimulationError(f"Rank {rank} failed.\n{text}")

    def _consider(self, rank: int) -> None:
        # A job file's layout tells which ranks differ; only a script's have to be found.
        searching = self.job.dry_run.ranks == "auto" and self.job.model is None
        if searching and rank not in self.wanted and len(self.wanted) < MAX_FOUND_RANKS:
            self.wanted.append(rank)
            self.ended.discard(rank)
            if rank not in self.alive:
                self.queue.append(rank)

    def _progress(self, rank: int, text: str) -> None:
        if self.on_progress is not None and rank in self.wanted:
            self.on_progress(rank, text)

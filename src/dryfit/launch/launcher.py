"""The parent's side: starts fork servers, and hands them the ranks of each simulation."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from dryfit import hooks
from dryfit.cores import usable_cores
from dryfit.errors import SimulationError
from dryfit.job import Job
from dryfit.launch.shipping import ship
from dryfit.launch.supervisor import Supervisor


class Server:
    """A process that has imported torch and installed one kind of device. It ends, with its ranks, when we do."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._lock = threading.Lock()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("TORCHELASTIC_")}
        environment.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # DDP complains that it cannot time this device.
        environment |= {
            "CUDA_VISIBLE_DEVICES": "",  # A real GPU is never touched.
            "ASCEND_RT_VISIBLE_DEVICES": "",
            "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
        }
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "dryfit.launch.server", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # Standard output is the report's.
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def fork(self, request: dict[str, Any]) -> Connection:
        """Start a rank."""
        ours, theirs = socket.socketpair()
        with theirs, self._lock:
            try:
                socket.send_fds(self._socket, [b"r"], [theirs.fileno()])
                connection = Connection(ours.detach())
                connection.send(request)
            except OSError:
                raise SimulationError("The simulation's process ended early; its message is above.") from None
        return connection

    def close(self) -> None:
        self._socket.close()
        with contextlib.suppress(ProcessLookupError):
            self._process.send_signal(signal.SIGTERM)
        self._process.wait()


class Launcher:
    """Pays for imports once, however many ranks and jobs it runs. ``simulate`` may be called from several threads."""

    def __init__(self) -> None:
        self._servers: dict[tuple[str, str], Server] = {}
        self._lock = threading.Lock()
        self._closed = False

    def __enter__(self) -> "Launcher":
        return self

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._closed = True
            while self._servers:
                self._servers.popitem()[1].close()

    def simulate(
        self,
        job: Job,
        staging: Path,
        on_progress: Callable[[int, str], None] | None = None,
        quiet: bool = False,
        function: Callable[[], Any] | None = None,
    ) -> list[Path]:
        """Write ``staging/rank_<r>/memory.pickle`` for each rank that the job asks for, and return those paths."""
        with self._lock:
            if self._closed:
                raise SimulationError("The launcher was closed.")
            # Libraries read the device's properties when they are imported.
            key = job.dry_run.target_device, repr(job.device)
            server = self._servers.get(key) or self._servers.setdefault(key, Server())
        # Hooks that the caller has registered hold in its ranks too.
        callables = function, hooks.fake_ops, hooks.environment_patches
        pickled = ship(callables)
        path = sys.path if any(callables) else None
        request = {"job": pickle.dumps(job), "quiet": quiet, "folder": os.getcwd(), "callables": pickled, "path": path}
        supervisor = Supervisor(job, lambda own: server.fork(request | own), staging, usable_cores(), on_progress)
        return supervisor.run()

"""Installs the simulated device in this process, starts a rank on it, and sums the rank up."""

import gc
import logging
import os
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch._dynamo  # Every optimizer imports it, and it must not find the stand-ins and look for a CUDA toolchain.

from dryfit.device import (
    attention,
    autocast,
    backend,
    composites,
    custom_ops,
    device_api,
    eager,
    phases,
    shortcuts,
    tensor_api,
    world,
)
from dryfit.device.callsite import assume
from dryfit.device.discovery import traffic
from dryfit.device.registry import install_kernels
from dryfit.device.state import Peers, sim
from dryfit.device.storage import forget_ledger, settle, waiting_device_bytes
from dryfit.device.work import tally
from dryfit.job import Job
from dryfit.patching import Patches
from dryfit.trace import Recorder

_NPU_RULES = (
    "kernel choices (attention, fused norms and optimizers, autocast) are borrowed from CUDA and unverified on an NPU",
    "kernel temporaries and BLAS workspaces are borrowed from CUDA and unverified; CANN's workspaces are missing",
    "allocator rules (rounding, segment sizes, pools per stream) are borrowed from CUDA and unverified on an NPU",
)
_CYCLES = "tensors in reference cycles were freed by Python's collector, which may run later in a real job"
_NOTABLE_BYTES = 16 << 20


def install(job: Job) -> None:
    """Set up what all ranks of this kind of device share. It cannot be undone."""
    sim.kind = job.dry_run.target_device
    _describe(job, 0)
    torch.set_num_threads(1)
    # Shape functions replace kernels on purpose.
    warnings.filterwarnings("ignore", "Warning only once for all operators")
    patches, with_device = Patches(), sim.kind != "cpu"
    if with_device:
        backend.register("npu" if sim.kind == "npu" else "simulated", device_api.backend_module())
        device_api.install(patches)
        tensor_api.install_surface(patches)
        autocast.install(patches)
    install_kernels(with_device)
    if with_device:
        composites.install()
    tensor_api.install_readers(patches)
    custom_ops.install(patches)
    eager.install(patches, with_device)
    phases.install(patches)
    world.install(patches)
    shortcuts.install(patches)
    patches.spread()


def _describe(job: Job, rank: int) -> None:
    sim.job, sim.spec, sim.rank, sim.world_size = job, job.device, rank, job.dry_run.virtual_world_size


class _NotesAsAssumptions(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        sim.recorder.assume("trainer", record.getMessage())


class _CycleWatch:
    """Memory that only the cycle collector frees is freed at another moment in a real run."""

    before = 0

    def __call__(self, phase: str, info: dict[str, int]) -> None:
        if phase == "start":
            self.before = waiting_device_bytes()
        elif info["collected"] and waiting_device_bytes() - self.before > _NOTABLE_BYTES:
            sim.recorder.assume("gc", _CYCLES)


def start(job: Job, rank: int, peers: Peers, stop: Callable[[], None]) -> None:
    """Become ``rank``. ``stop`` is called once a script has made enough steps, and must not return."""
    _describe(job, rank)
    settings = job.dry_run
    sim.peers, sim.stop = peers, stop
    sim.stack_depth = settings.snapshot.stack_depth if settings.snapshot.capture_stacks else 0
    forget_ledger()
    sim.recorder = Recorder(
        settings.alloc_conf,
        sim.capacity_bytes(),
        raise_on_oom=settings.oom == "raise",
        caching=sim.kind != "cpu",
        device_bytes=job.device.memory_bytes,
    )
    os.environ.update(world.torchrun_environment())
    sim.before_first_allocation.append(partial(_follow_alloc_conf, _alloc_conf_in_environment()))
    phases.loop.step_limit = settings.steps if job.model is None else 0
    attention.set_default_order()
    gc.callbacks.append(_CycleWatch())
    notes = logging.getLogger("dryfit.trainer")
    notes.addHandler(_NotesAsAssumptions(logging.WARNING))
    notes.propagate = False
    for rule in _NPU_RULES if sim.kind == "npu" else ():
        sim.recorder.assume("npu", rule)


def _alloc_conf_in_environment() -> str:
    return os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")


def _follow_alloc_conf(inherited: str) -> None:
    """The allocator reads its variable when it starts, so a script can still set it."""
    own, asked = _alloc_conf_in_environment(), sim.job.dry_run.alloc_conf
    if own in (inherited, asked):
        return
    if asked == inherited:
        sim.recorder.configure(own)
    else:
        assume(f"the script sets the allocator to {own!r}, but {asked!r} was simulated, as asked")


def finish(metadata: dict[str, Any], ended: str) -> dict[str, Any]:
    """The rank's snapshot."""
    lasting = phases.loop.summary()
    traffic.conclude()
    settle()
    overhead, source = sim.job.overhead(sim.communicators)
    summary = {**lasting, **tally.summary(), "overhead_bytes": overhead, "overhead_source": source, "ended": ended}
    return sim.recorder.snapshot(metadata, summary | {"seconds": {"cpu": sum(os.times()[:2])}})

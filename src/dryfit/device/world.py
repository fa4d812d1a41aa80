"""Makes ``torch.distributed`` start without peers, and build simulated groups whatever backend is asked for."""

import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed import distributed_c10d as c10d

from dryfit.device.callsite import assume
from dryfit.device.process_group import SimulatedGroup
from dryfit.device.state import sim
from dryfit.errors import InputError
from dryfit.patching import Patches

_PLUGIN = "dryfit"


def torchrun_environment() -> dict[str, str]:
    node, local_rank = divmod(sim.rank, sim.device_count)
    numbers = {
        "RANK": sim.rank,
        "WORLD_SIZE": sim.world_size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": sim.device_count,
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": -(-sim.world_size // sim.device_count),
        "ROLE_RANK": sim.rank,
        "ROLE_WORLD_SIZE": sim.world_size,
        "MASTER_PORT": 29500,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    words = {"MASTER_ADDR": "127.0.0.1", "ROLE_NAME": "default", "TORCHELASTIC_RUN_ID": "dryfit"}
    return {name: str(number) for name, number in numbers.items()} | words


def _rendezvous(url: str, rank: int = -1, world_size: int = -1, **_: Any) -> Iterator[tuple[Any, int, int]]:
    yield dist.HashStore(), sim.rank if rank < 0 else rank, sim.world_size if world_size < 0 else world_size


class _Store(dist.HashStore):
    """Stands in for TCPStore, which would wait for the other ranks."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()


def _backend_name(asked: str) -> str:
    return f"cpu:gloo,{sim.kind}:{_native_backend()}" if asked == "undefined" and sim.kind != "cpu" else asked


def _native_backend() -> str:
    return {"cuda": "nccl", "npu": "hccl", "cpu": "gloo"}[sim.kind]


def _new_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    named = _signature(original).bind(*args, **kwargs).arguments
    asked = str(named["backend"])
    ranks = named["global_ranks_in_group"] or list(range(named["group_size"]))
    if not named["global_ranks_in_group"] and named["group_size"] != sim.world_size:
        assume(f"the script set its own world size of {named['group_size']}, in place of {sim.world_size}")

    def create(store: Any, rank: int, size: int, timeout: Any) -> SimulatedGroup:
        return SimulatedGroup(rank, ranks, _backend_name(asked), named["group_name"], store)

    c10d.Backend._plugins[_PLUGIN.upper()] = c10d.Backend._BackendPlugin(create, False)
    group, store = original(**named | {"backend": _PLUGIN, "backend_options": None, "device_id": None})
    if isinstance(group, SimulatedGroup):
        c10d._world.pg_map[group] = (named["backend"], store)
        config = group.backend if ":" in group.backend else ",".join(f"{d}:{asked}" for d in group._device_types)
        c10d._world.pg_backend_config[group] = config
    return group, store


_signatures: dict[Any, inspect.Signature] = {}


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    if function not in _signatures:
        _signatures[function] = inspect.signature(function)
    return _signatures[function]


def _spawn(fn: Callable[..., Any], args: Any = (), nprocs: int = 1, *_: Any, **__: Any) -> None:
    """Each rank already has a process, so this one runs only its own worker."""
    if nprocs not in (sim.device_count, sim.world_size):
        raise InputError(
            f"The script spawns {nprocs} workers, but the simulated world has {sim.world_size}. "
            f"Pass --world-size {nprocs}."
        )
    fn(sim.rank if nprocs == sim.world_size else int(os.environ["LOCAL_RANK"]), *args)


class _NcclOptions:
    """Takes the settings that scripts give to NCCL; a CPU build has no such class."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.config = type("NCCLConfig", (), {})()


def install(patches: Patches) -> None:
    devices = ["cpu"] if sim.kind == "cpu" else ["cpu", sim.kind]
    c10d.Backend.register_backend(_PLUGIN, None, devices=devices)
    if sim.kind == "npu":
        c10d.Backend.register_backend("hccl", None, devices=["npu"])
    c10d.Backend.default_device_backend_map[sim.kind] = _native_backend()
    if sim.kind == "cuda":
        patches.replace(c10d, "is_nccl_available", lambda: True)
        patches.set(c10d, "default_pg_nccl_timeout", c10d.default_pg_timeout)
        if not hasattr(dist, "ProcessGroupNCCL"):
            stand_in = type("ProcessGroupNCCL", (), {"Options": _NcclOptions})
            patches.set(dist, "ProcessGroupNCCL", stand_in)
            patches.set(c10d, "ProcessGroupNCCL", stand_in)
    patches.replace(c10d, "rendezvous", _rendezvous)
    patches.set(dist, "TCPStore", _Store)
    patches.wrap(c10d, "_new_process_group_helper", _new_group)
    patches.replace(c10d, "_store_based_barrier", lambda *args, **kwargs: None)
    for name in ("spawn", "start_processes"):
        patches.replace(torch.multiprocessing, name, _spawn)

"""This rank's place in the world, and the groups that it belongs to."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from dryfit.job import Topology

BACKENDS = {"cuda": "nccl", "npu": "hccl", "cpu": "gloo"}


@dataclass(frozen=True)
class Axis:
    """The ranks that differ from this one along one axis of the world."""

    ranks: range = range(1)
    index: int = 0
    group: dist.ProcessGroup = None

    @property
    def size(self) -> int:
        return len(self.ranks)

    def span(self, length: int, index: int | None = None) -> tuple[int, int]:
        """Start and size of a rank's part of ``length`` items. As in FSDP, the last parts may be short or empty."""
        most = -(-length // self.size)
        start = min(length, most * (self.index if index is None else index))
        return start, min(most, length - start)


@dataclass(frozen=True)
class Sharding:
    """Parameters are split over ``shard`` and copied over ``replicate``."""

    replicate: Axis
    shard: Axis

    def mesh(self, device_type: str) -> DeviceMesh:
        if self.replicate.size == 1:
            return DeviceMesh.from_group(self.shard.group, device_type, mesh_dim_names=("shard",))
        with torch.device("cpu"):
            offsets = torch.tensor(self.replicate.ranks) - self.replicate.ranks[self.replicate.index]
            ranks = offsets[:, None] + torch.tensor(self.shard.ranks)
        groups = [self.replicate.group, self.shard.group]
        return DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=("replicate", "shard"))


class World:
    """Makes only the groups that hold this rank, so that set-up does not grow with the world."""

    def __init__(self, sizes: Topology, device: torch.device) -> None:
        self.sizes, self.device, self.rank = sizes, device, dist.get_rank()
        self._groups = {range(sizes.world_size): dist.group.WORLD}
        self.tp = self._axis(sizes.tp, 1)
        self.cp = self._axis(sizes.cp, sizes.tp)
        self.ep = self._axis(sizes.ep, 1)
        self.pp = self._axis(sizes.pp, sizes.ranks_per_stage)
        # So many ranks see different tokens: those of ``dense``.
        self.data_ranks = sizes.dp * sizes.cp
        self.dp_index = self.rank % sizes.ranks_per_stage // (sizes.cp * sizes.tp)
        copy = sizes.dp_shard * sizes.tp
        replicate = self._axis(sizes.dp_replicate, copy)
        self.dense = Sharding(replicate, self._axis(sizes.dp_shard, sizes.tp))
        self.experts = Sharding(replicate, self._axis(copy // sizes.ep, sizes.ep))

    def pipeline_ends(self) -> Axis:
        """Pairs the first pipeline rank with the last. The others pair up too, as all must make as many groups."""
        opposite = self.pp.ranks[self.pp.size - 1 - self.pp.index]
        low, high = sorted((self.rank, opposite))
        ranks = range(low, high + 1, max(high - low, 1))
        return Axis(ranks, ranks.index(self.rank), dist.new_group(list(ranks), use_local_synchronization=True))

    def _axis(self, size: int, stride: int) -> Axis:
        index = self.rank // stride % size
        ranks = range(self.rank - index * stride, self.rank + (size - index) * stride, stride)
        if ranks not in self._groups:
            self._groups[ranks] = dist.new_group(list(ranks), use_local_synchronization=True)
        return Axis(ranks, index, self._groups[ranks])


@contextmanager
def joined(device_type: str) -> Iterator[torch.device]:
    """Join torchrun's world, or be a world of one without it."""
    device = torch.device(device_type)
    if device_type != "cpu":
        device = torch.device(device_type, int(os.environ.get("LOCAL_RANK", 0)))
        torch.get_device_module(device_type).set_device(device)
    if dist.is_initialized():
        yield device
        return
    if "RANK" in os.environ:
        dist.init_process_group(BACKENDS[device_type])
    else:
        dist.init_process_group(BACKENDS[device_type], store=dist.HashStore(), rank=0, world_size=1)
    yield device
    # Not after an error: peers may be inside a collective, and this would wait for them.
    dist.destroy_process_group()

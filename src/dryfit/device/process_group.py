"""A process group without peers. It holds and allocates what NCCL would, and moves nothing."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from dryfit.device import exchange, kernels, values
from dryfit.device.discovery import traffic
from dryfit.device.operators import tensors_in
from dryfit.device.state import sim
from dryfit.device.storage import enter_site
from dryfit.device.work import tally

Tensors = list[torch.Tensor]


class Work(dist.Work):
    """Keeps a collective's tensors alive until it is waited for, as NCCL's does."""

    def __init__(self, results: Tensors, inputs: Tensors, scratch: Sequence[Any] = ()) -> None:
        super().__init__()
        self.results, self.inputs, self.scratch = results, inputs, list(scratch)

    def wait(self, timeout: Any = None) -> bool:
        self.inputs = []
        kernels.give_back(self.scratch)
        self.scratch = []
        return True

    def __del__(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return True

    is_success = is_completed

    def result(self) -> Tensors:
        return self.results

    def get_future(self) -> Any:
        future: Any = torch.futures.Future()
        future.set_result(self.results)
        return future


class _Backend:
    """Answers what PyTorch asks a group's backend."""

    supports_splitting = supports_coalescing = supports_time_estimate = False

    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: None


class SimulatedGroup(dist.ProcessGroup):
    def __init__(self, rank: int, ranks: list[int], backend: str, name: str, store: Any) -> None:
        super().__init__(rank, len(ranks))
        self.me, self.ranks, self.backend, self.label, self.store = rank, ranks, backend, name, store
        self.description = ""
        self.serves_host = sim.kind == "cpu" or backend not in ("nccl", "hccl")
        self.has_communicator = False

    def getBackendName(self) -> str:
        # DDP's C++ logger takes a group of that name apart.
        return "simulated gloo" if self.backend == "gloo" else self.backend

    def name(self) -> str:
        return self.backend

    def getGroupName(self) -> str:
        return self.label

    def getGroupDesc(self) -> str:
        return self.description

    def setGroupName(self, name: str) -> None:
        self.label = name

    def setGroupDesc(self, description: str) -> None:
        self.description = description

    _get_backend_name = name
    _set_group_name, _set_group_desc = setGroupName, setGroupDesc
    group_name, group_desc = property(getGroupName), property(getGroupDesc)

    @property
    def _device_types(self) -> list[torch.device]:
        kinds = ["cpu"] * self.serves_host + [sim.kind] * (sim.kind != "cpu")
        return [torch.device(kind) for kind in kinds]

    def _get_backend(self, device: Any) -> _Backend:
        return _Backend()

    def get_group_store(self) -> Any:
        return self.store

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        return None

    monitored_barrier = shutdown = abort = set_timeout = _start_coalescing = _set_default_backend = _nothing

    def _end_coalescing(self, device: Any) -> Work:
        return Work([], [])

    def _issue(self, op: str, results: Tensors, inputs: Tensors, flat_bytes: int = 0) -> Work:
        """Account for one collective, which may need a flat buffer until it is waited for."""
        tensors = results + inputs
        on_host = any(tensor.is_cpu for tensor in tensors)
        if on_host and not self.serves_host:
            raise RuntimeError("No backend type associated with device type cpu")
        if not on_host and not self.has_communicator and len(self.ranks) > 1 and self.backend != "gloo":
            self.has_communicator = True
            sim.add_communicator()
        if len(self.ranks) > 1:
            nbytes = max(sum(tensor.nbytes for tensor in side) for side in (results, inputs))
            tally.step.collectives[op, len(self.ranks), abs(self.ranks[1] - self.ranks[0]), nbytes] += 1
        scratch = (
            kernels.take([flat_bytes], op, enter_site()) if flat_bytes and (not on_host or sim.kind == "cpu") else []
        )
        return Work(results, inputs, scratch)

    def barrier(self, opts: Any = None) -> Work:
        return Work([], [])

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        tensors = tensors_in([tensors])
        for tensor in tensors if len(self.ranks) > 1 else ():
            exchange.all_reduce(tensor, self.ranks, _reduce_op(opts))
        return self._issue("all_reduce", tensors, [])

    allreduce_coalesced = reduce = allreduce

    def broadcast(self, tensors: Any, opts: Any = 0) -> Work:
        tensors, root = tensors_in([tensors]), getattr(opts, "rootRank", opts)
        for tensor in tensors if len(self.ranks) > 1 else ():
            traffic.note_broadcast(self.ranks[root], tensor.nbytes)
            if root == self.me:
                exchange.send(tensor, f"broadcast {self.label} {root}")
            else:
                exchange.receive(tensor, self.ranks[root], f"broadcast {self.label} {root}")
        return self._issue("broadcast", tensors, [])

    def all_gather_single_coalesced(self, targets: Tensors, sources: Tensors, opts: Any = None) -> Work:
        for target, source in zip(targets, sources, strict=True):
            _check_sizes(target, source, len(self.ranks), "output")
            exchange.all_gather(target, source, self.ranks)
        return self._issue("all_gather", targets, sources, _gloo_copy(targets))

    def all_gather_single(self, target: torch.Tensor, source: torch.Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([target], [source])

    def allgather(self, targets: Any, sources: Any, opts: Any = None) -> Work:
        targets, (source,) = tensors_in(targets), tensors_in([sources])
        for target, rank in zip(targets, self.ranks, strict=False):
            exchange.all_gather(target, source, [rank])
        return self._issue("all_gather", targets, [source], _flat_bytes(targets))

    def gather(self, targets: Any, sources: Any, opts: Any = None) -> Work:
        targets = tensors_in(targets)
        for target, rank in zip(targets, self.ranks, strict=False):
            exchange.all_gather(target, sources[0], [rank])
        return self._issue("gather", targets, sources)

    def scatter(self, targets: Tensors, sources: Any, opts: Any) -> Work:
        sources, root = tensors_in(sources), opts.rootRank
        if root != self.me:
            exchange.receive(targets[0], self.ranks[root], f"scatter {self.label} {root} {self.me}")
        for index, source in enumerate(sources):
            if index == self.me:
                values.copy(targets[0], source)
            else:
                exchange.send(source, f"scatter {self.label} {root} {index}")
        return self._issue("scatter", targets, sources)

    def reduce_scatter_single_coalesced(self, targets: Tensors, sources: Tensors, opts: Any = None) -> Work:
        for target, source in zip(targets, sources, strict=True):
            _check_sizes(source, target, len(self.ranks), "input")
            exchange.reduce_scatter(target, source, self.ranks, self.me, _reduce_op(opts))
        return self._issue("reduce_scatter", targets, sources, _gloo_copy(sources))

    def reduce_scatter_single(self, target: torch.Tensor, source: torch.Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([target], [source], opts)

    def reduce_scatter(self, targets: Tensors, sources: Any, opts: Any = None) -> Work:
        sources = tensors_in(sources)
        values.copy(targets[0], sources[self.me])
        exchange.all_reduce(targets[0], self.ranks, _reduce_op(opts))
        return self._issue("reduce_scatter", targets, sources, _flat_bytes(sources))

    def all_to_all_single(self, target: Any, source: Any, receive: Any, send: Any, opts: Any = None) -> Work:
        for tensor, splits in ((target, receive), (source, send)):
            if splits and (len(splits) != len(self.ranks) or sum(splits) != len(tensor)):
                raise RuntimeError("Split sizes doesn't match total dim 0 size")
            if not splits and len(tensor) % len(self.ranks):
                raise RuntimeError("Tensor's dim 0 does not divide equally across group size")
        traffic.note_all_to_all(self.ranks, send, len(target))
        exchange.all_to_all(target, source, self.ranks, self.me, receive, send)
        return self._issue("all_to_all", [target], [source])

    def alltoall(self, targets: Tensors, sources: Tensors, opts: Any = None) -> Work:
        traffic.note_all_to_all(self.ranks, [source.numel() for source in sources], sum(map(torch.numel, targets)))
        for target, rank in zip(targets, self.ranks, strict=True):
            exchange.all_gather(target, sources[self.me], [rank])
        return self._issue("all_to_all", targets, sources)

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        traffic.note_message(self.ranks, self.ranks[peer], sent=True)
        exchange.send(tensors[0], f"send {self.label} {self.me} {peer}")
        return self._issue("send", [], tensors)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        traffic.note_message(self.ranks, self.ranks[peer], sent=False)
        exchange.receive(tensors[0], self.ranks[peer], f"send {self.label} {peer} {self.me}")
        return self._issue("recv", tensors, [])

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        values.forget(tensors)
        work = self._issue("recv", tensors, [])
        work._source_rank = lambda: (self.me + 1) % len(self.ranks)
        return work

    # The names before torch 2.13.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single


def _reduce_op(opts: Any) -> Any:
    return dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)


def _flat_bytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors) if len({tensor.shape for tensor in tensors}) == 1 else 0


def _gloo_copy(tensors: Tensors) -> int:
    """NCCL works in the caller's tensors, where gloo stages the whole of them."""
    return sum(tensor.nbytes for tensor in tensors) if sim.kind == "cpu" else 0


def _check_sizes(whole: torch.Tensor, part: torch.Tensor, size: int, which: str) -> None:
    if whole.numel() != part.numel() * size:
        raise ValueError(f"{which} tensor size must be equal to world_size times the other tensor's size")

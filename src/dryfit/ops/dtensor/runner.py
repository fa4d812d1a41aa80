"""Runs a call through the real DTensor, with a thread for each rank."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from dryfit.errors import first_line
from dryfit.ops.audit.cases import RANKS, Fault, doubting_draws, mismatch, pieces_mismatch
from dryfit.ops.dtensor import internals
from dryfit.ops.placements import REPLICATE, is_partial, reduction, shard, shard_dim
from dryfit.ops.pytorch.operation import Operation
from dryfit.ops.results import Behaviour, Placements
from dryfit.ops.truth.compare import as_array
from dryfit.ops.truth.data import Draw
from dryfit.ops.truth.search import Truth


def to_dtensor(placement: str) -> Any:
    dim = shard_dim(placement)
    if dim is not None:
        return Shard(dim)
    return Partial(reduction(placement)) if is_partial(placement) else Replicate()


def from_dtensor(placement: Any) -> str:
    """DTensor's own kinds of Partial and Shard keep their names."""
    if type(placement) is Shard:
        return shard(placement.dim)
    if type(placement) is Partial:
        return f"P({placement.reduce_op})"
    return REPLICATE if type(placement) is Replicate else type(placement).__name__.lstrip("_")


@dataclass
class _Answer:
    behaviour: Behaviour
    outputs: list[torch.Tensor]


class _Ranks:
    def __init__(self) -> None:
        self.activity = internals.make_threads_ranks()
        self.threads = [ThreadPoolExecutor(1) for _ in range(RANKS.ranks)]
        self.own = threading.local()
        store = dist.HashStore()

        def join(rank: int) -> None:
            internals.join_group(rank, RANKS.ranks, store)
            self.own.mesh = init_device_mesh("cpu", (RANKS.ranks,))

        self.on_all(join)

    def on_all(self, function: Callable[[int], Any]) -> list[Any]:
        """Each rank's result. If one fails, the others are released from their collectives and its error is raised."""

        def guarded(rank: int) -> Any:
            try:
                return function(rank)
            except Exception:
                internals.abandon_collectives()
                raise

        futures = [thread.submit(guarded, rank) for rank, thread in enumerate(self.threads)]
        errors = [error for future in futures if isinstance(error := future.exception(), Exception)]
        if errors:
            internals.resume_collectives()
            raise errors[0]
        return [future.result() for future in futures]

    def run(self, operation: Operation, draw: Draw, inputs: Placements) -> list[_Answer]:
        pieces = [draw.local(inputs, RANKS, rank) for rank in range(RANKS.ranks)]

        def on_rank(rank: int) -> _Answer:
            tensors = [
                DTensor.from_local(
                    piece, self.own.mesh, [to_dtensor(placement)], shape=whole.shape, stride=whole.stride()
                )
                for piece, placement, whole in zip(pieces[rank], inputs, draw.tensors, strict=True)
            ]
            self.activity.clear()
            outputs = operation.run(tensors)
            labels = tuple(from_dtensor(o.placements[0]) if isinstance(o, DTensor) else REPLICATE for o in outputs)
            moves = tuple(
                f"{list(shape)}: {from_dtensor(old)} to {from_dtensor(new)}"
                for old, new, shape in self.activity.redistributions
            )
            return _Answer(Behaviour(inputs, labels, moves, self.activity.collectives > 0), outputs)

        return self.on_all(on_rank)

    def problem(self, draw: Draw, answers: list[_Answer]) -> str | None:
        """``full_tensor`` has the last word, but comparing the pieces settles most cases quicker."""
        labels = answers[0].behaviour.outputs
        if all(label == REPLICATE or "(" in label for label in labels):
            by_rank = [[as_array(_local(output)) for output in answer.outputs] for answer in answers]
            if pieces_mismatch(draw, labels, by_rank) is None and _cut_as_labelled(answers):
                return None
        try:
            gathered = self.on_all(lambda rank: [_gathered(output) for output in answers[rank].outputs])
        except Exception as error:
            raise RuntimeError(f"full_tensor() raises: {first_line(error)}") from error
        return next(filter(None, (mismatch(draw, tensors) for tensors in gathered)), None)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return local.wait() if hasattr(local, "wait") else local


def _gathered(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _cut_as_labelled(answers: list[_Answer]) -> bool:
    for output, label in zip(answers[0].outputs, answers[0].behaviour.outputs, strict=True):
        dim = shard_dim(label)
        if dim is not None and _local(output).shape[dim] != RANKS.sizes(output.shape[dim])[0]:
            return False
    return True


@cache
def _ranks() -> _Ranks:
    return _Ranks()


def observe(truth: Truth, choices: list[Placements]) -> tuple[list[Behaviour], list[Fault]]:
    """What DTensor does with each choice of placements. It takes over the process, so run it isolated."""
    behaviours, faults = [], []
    for inputs in choices:
        behaviour, fault = _observe_one(truth, inputs)
        behaviours.append(behaviour)
        faults += [fault] if fault else []
    return behaviours, faults


def _observe_one(truth: Truth, inputs: Placements) -> tuple[Behaviour, Fault | None]:
    ranks, draw = _ranks(), truth.checker.draws.first
    try:
        answers = ranks.run(truth.operation, draw, inputs)
        problem = ranks.problem(draw, answers) if truth.comparable else None
    except Exception as error:
        return Behaviour(inputs, error=first_line(error)), None
    behaviour = answers[0].behaviour
    known = any((rule.inputs, rule.outputs) == (inputs, behaviour.outputs) for rule in truth.rules)
    if truth.comparable and not (problem or known or behaviour.communicates or behaviour.redistributions):
        for draw in doubting_draws(truth):
            try:
                problem = ranks.problem(draw, ranks.run(truth.operation, draw, inputs))
            except Exception:  # A loud failure is not a wrong answer.
                continue
            if problem:
                break
    if problem is None:
        return behaviour, None
    return replace(behaviour, wrong=problem), Fault(inputs, behaviour.outputs, problem, draw.flavour.source)

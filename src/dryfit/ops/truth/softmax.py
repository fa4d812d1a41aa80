"""Sharding the dim that a softmax runs over, wherever in the call that softmax is."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from dryfit.ops.placements import Split
from dryfit.ops.pytorch.operation import Operation
from dryfit.ops.pytorch.tracing import Observer, aten_operators
from dryfit.ops.results import Placements
from dryfit.ops.truth.checker import UNCHANGED, LocalCall
from dryfit.ops.truth.data import Draw
from dryfit.ops.truth.rewrites import RemappedIndices, index_paths

_SOFTMAX = ("aten._softmax.default", "aten._safe_softmax.default")
_LOG_SOFTMAX = "aten._log_softmax.default"
_LOGSUMEXP = "aten.logsumexp.default"
_NORMALISERS = (*_SOFTMAX, _LOG_SOFTMAX, _LOGSUMEXP)
_TEXT = "all-reduce the softmax statistics (maximum and sum of exponentials), and rescale the local result with them"


class _Statistics(Observer):
    """Notes the local log-sum-exp. Given the whole one, it also corrects the local result."""

    def __init__(self, whole: torch.Tensor | None = None) -> None:
        super().__init__()
        self.whole = whole
        self.local = torch.empty(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if str(func) not in _NORMALISERS:
            return result
        self.local = result if str(func) == _LOGSUMEXP else args[0].logsumexp(args[1], keepdim=True)
        if self.whole is None:
            return result
        if str(func) == _LOGSUMEXP:
            return self.whole
        if str(func) == _LOG_SOFTMAX:
            return (result + self.local - self.whole).masked_fill(args[0] == -math.inf, 0)
        return result * (self.local - self.whole).exp()


@dataclass
class RescaledSoftmax(LocalCall):
    inner: LocalCall
    description: str = field()
    communicates = True

    def results(
        self, operation: Operation, draw: Draw, inputs: Placements, split: Split
    ) -> Iterator[list[torch.Tensor]]:
        def run(rank: int, statistics: _Statistics) -> list[torch.Tensor]:
            tensors = draw.local(inputs, split, rank)
            with sdpa_kernel(SDPBackend.MATH), statistics:  # Fused attention hides its softmax.
                return self.inner.on_rank(operation, tensors, split, rank)

        noted = [_Statistics() for _ in range(split.ranks)]
        for rank, statistics in enumerate(noted):
            run(rank, statistics)
        whole = torch.stack([statistics.local for statistics in noted]).logsumexp(0)
        for rank in range(split.ranks):
            yield run(rank, _Statistics(whole))


def has_softmax(operation: Operation, draw: Draw) -> bool:
    with sdpa_kernel(SDPBackend.MATH):
        return any(operator in _NORMALISERS for operator in aten_operators(operation, draw.tensors))


def softmax_rewrites(operation: Operation, inputs: Placements, size: int) -> Iterator[LocalCall]:
    yield RescaledSoftmax(UNCHANGED, _TEXT)
    for path in index_paths(operation, inputs):
        text = (
            f"{_TEXT}; subtract the shard's offset from {operation.label(path)}, and mask what falls outside the shard"
        )
        yield RescaledSoftmax(RemappedIndices(path, inputs, size, False, text, fill=-math.inf), text)

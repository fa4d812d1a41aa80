"""Which part of each parameter a rank holds.

Tensor and expert parallelism cut a parameter first, into plain tensors. FSDP then shards the rows of what is left.
"""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from dryfit.trainer.world import Axis


@dataclass
class Layout:
    shape: tuple[int, ...]
    # A weight matrix inside a layer, or a stack of them: what Muon is for.
    is_matrix: bool = False
    cut: Axis = field(default_factory=Axis)
    cut_dim: int = 0
    fsdp: Axis = field(default_factory=Axis)
    # Stored as (experts x rows, columns), for FSDP to shard inside an expert.
    flattened: bool = False
    # Each tensor-parallel rank computes only a part of the gradient.
    partial: bool = False
    # The first and the last pipeline stage each hold a copy.
    tied: bool = False
    grad_scale: float = 1.0

    @property
    def cut_shape(self) -> tuple[int, ...]:
        return tuple(self.cut.span(size)[1] if dim == self.cut_dim else size for dim, size in enumerate(self.shape))

    def rows(self, index: int | None = None) -> tuple[int, int]:
        """Start and count of an FSDP rank's rows, with all dims but the last counted as rows."""
        shape = self.cut_shape
        if self.flattened:
            return self.fsdp.span(math.prod(shape[:-1]), index)
        start, count = self.fsdp.span(shape[0], index)
        return start * math.prod(shape[1:-1]), count * math.prod(shape[1:-1])


def local(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@dataclass
class Shard:
    """A parameter as the optimizer sees it. ``values`` is a plain tensor over this rank's part."""

    name: str
    parameter: nn.Parameter
    layout: Layout

    def __post_init__(self) -> None:
        self.values = local(self.parameter).detach() if isinstance(self.parameter, DTensor) else self.parameter

"""Collectives that autograd can follow. Each is named for its forward pass, and none changes its input."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dryfit.trainer.world import Axis

# torch 2.13 renamed these two.
_all_gather_single = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_reduce_scatter_single = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Callable[[Tensor], Tensor], backward: Callable[..., Tensor]) -> Tensor:
        ctx.reverse = backward
        # A view made in here could not be changed in place afterwards, as models do with residuals.
        return forward(x).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.reverse(grad), None, None


def add_up_(x: Tensor, *axes: Axis) -> Tensor:
    """Sum in place over each axis, outside autograd. ``x`` must be on the device."""
    for axis in axes:
        if axis.size > 1:
            dist.all_reduce(x, group=axis.group)
    return x


def _summed(x: Tensor, axis: Axis) -> Tensor:
    return add_up_(x.clone(memory_format=torch.contiguous_format), axis)


def _padded(x: Tensor, dim: int, length: int) -> Tensor:
    missing = length - x.shape[dim]
    return torch.nn.functional.pad(x, (0, 0) * (x.ndim - 1 - dim) + (0, missing)) if missing else x


def _gathered(x: Tensor, axis: Axis, dim: int, length: int) -> Tensor:
    x = _padded(x, dim, axis.span(length, 0)[1]).contiguous()
    parts = x.new_empty(axis.size, *x.shape)
    getattr(dist, _all_gather_single)(parts.flatten(0, 1), x, group=axis.group)
    return parts.movedim(0, dim).flatten(dim, dim + 1).narrow(dim, 0, length)


def _scattered(x: Tensor, axis: Axis, dim: int) -> Tensor:
    length = x.shape[dim]
    x = _padded(x, dim, axis.span(length, 0)[1] * axis.size)
    parts = x.unflatten(dim, (axis.size, -1)).movedim(dim, 0).contiguous()
    own = parts.new_empty(parts.shape[1:])
    getattr(dist, _reduce_scatter_single)(own, parts.flatten(0, 1), group=axis.group)
    return own.narrow(dim, 0, axis.span(length)[1])


def _own(x: Tensor, axis: Axis, dim: int) -> Tensor:
    return x.narrow(dim, *axis.span(x.shape[dim])).clone(memory_format=torch.contiguous_format)


def share(x: Tensor, axis: Axis) -> Tensor:
    """Hand a tensor that every rank holds to work that is split, so that its gradients add up."""
    return _Paired.apply(x, lambda x: x, lambda grad: _summed(grad, axis))


def divide_gradient(x: Tensor, axis: Axis) -> Tensor:
    """For work that every rank repeats after ``share``."""
    return _Paired.apply(x, lambda x: x, lambda grad: grad / axis.size)


def all_reduce(x: Tensor, axis: Axis) -> Tensor:
    return _Paired.apply(x, lambda x: _summed(x, axis), lambda grad: grad)


def split(x: Tensor, axis: Axis, dim: int) -> Tensor:
    """This rank's part of a tensor that every rank holds."""
    length = x.shape[dim]
    return _Paired.apply(x, lambda x: _own(x, axis, dim), lambda grad: _gathered(grad, axis, dim, length))


def all_gather(x: Tensor, axis: Axis, dim: int, length: int | None = None, *, for_split_work: bool = False) -> Tensor:
    """The whole from its parts. Its gradient is the same on every rank, unless it is ``for_split_work``."""
    whole = x.shape[dim] * axis.size if length is None else length
    reverse = _scattered if for_split_work else _own
    return _Paired.apply(x, lambda x: _gathered(x, axis, dim, whole), lambda grad: reverse(grad, axis, dim))


def reduce_scatter(x: Tensor, axis: Axis, dim: int) -> Tensor:
    length = x.shape[dim]
    return _Paired.apply(x, lambda x: _scattered(x, axis, dim), lambda grad: _gathered(grad, axis, dim, length))


def _exchanged(x: Tensor, axis: Axis, receive: list[int] | None, send: list[int] | None) -> Tensor:
    received = x.new_empty(len(x) if receive is None else sum(receive), *x.shape[1:])
    dist.all_to_all_single(received, x.contiguous(), receive, send, group=axis.group)
    return received


def all_to_all(x: Tensor, axis: Axis, receive: list[int] | None = None, send: list[int] | None = None) -> Tensor:
    """Exchange rows: so many with each rank, or equal parts."""
    return _Paired.apply(
        x, lambda x: _exchanged(x, axis, receive, send), lambda grad: _exchanged(grad, axis, send, receive)
    )

"""Host operators: small ones run for real, and large results get no data, so a model of any size can be built."""

from collections.abc import Callable
from typing import Any

import torch

from dryfit.device.content import MAX_INTEGER_BYTES
from dryfit.device.operators import HOST_KEYS, Arguments, Keywords, Operator, tensors_in
from dryfit.device.plans import plan_for
from dryfit.device.resizing import dense_layout
from dryfit.device.state import native, sim
from dryfit.device.storage import Layout, adopt, block_of, block_of_storage, settle, totals

Kernel = Callable[[Operator, Arguments, Keywords], Any]

_REAL_FLOAT_BYTES = 1 << 20
# Once the host holds this much, only tiny tensors are real: a model may be made of many small ones.
_REAL_BUDGET_BYTES = 384 << 20
_TINY_BYTES = 256
_GENERATOR_STATE_BYTES = 8 << 10  # C++ reads a copy of the generator's state, so that must always be real.
_NEVER_GROW = {"_local_scalar_dense", "equal", "fill_", "zero_", "copy_"}


def serve(op: Operator, original: Any, simulated: Kernel, args: Arguments, kwargs: Keywords) -> Any:
    if native.depth:
        return original.call_boxed(HOST_KEYS, *op.boxed(args), **kwargs)
    given = tensors_in((*args, *kwargs.values()))
    if not all(map(_is_real, given)) or not _stays_small(op, args, kwargs, given):
        return simulated(op, args, kwargs)
    pinned = bool(kwargs.get("pin_memory"))
    if pinned:
        kwargs["pin_memory"] = None
    with native:
        result = original.call_boxed(HOST_KEYS, *op.boxed(args), **kwargs)
    arguments = {id(tensor) for tensor in given}
    for tensor in tensors_in([result]):
        if tensor.layout is torch.strided and (id(tensor) not in arguments or op.has_out or op.base == "resize_"):
            adopt(tensor, op.name, pinned)
    return result


def _is_real(tensor: torch.Tensor) -> bool:
    block = block_of(tensor) if tensor.numel() else block_of_storage(tensor.untyped_storage())
    return tensor.is_cpu if block is None else block.real


def _stays_small(op: Operator, args: Arguments, kwargs: Keywords, given: list[torch.Tensor]) -> bool:
    if op.base in _NEVER_GROW or (op.written_parameters and not op.has_out and op.base != "resize_"):
        return True
    if op.base == "resize_":
        return _may_be_real(dense_layout(args[1], args[0].dtype))
    if op.pointwise and all(tensor.numel() <= 1 for tensor in given):
        return True
    try:
        plan = plan_for(op, args, kwargs, [])
    except Exception:
        # There is no meta kernel, or the call is wrong. The real kernel knows best either way.
        return True
    return all(map(_may_be_real, plan.fresh + [layout for _, layout in plan.resized]))


def _may_be_real(layout: Layout) -> bool:
    if layout.nbytes <= (_GENERATOR_STATE_BYTES if layout.dtype == torch.uint8 else _TINY_BYTES):
        return True
    settle()
    # On the cpu target the host is the device, and the model must not really run.
    limit = MAX_INTEGER_BYTES if not layout.is_float else 0 if sim.kind == "cpu" else _REAL_FLOAT_BYTES
    return layout.nbytes <= min(limit, _REAL_BUDGET_BYTES - totals.real_host_bytes)

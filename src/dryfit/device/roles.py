"""Learns which allocations are parameters, gradients, buffers and optimizer state."""

import gc
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from dryfit.device.state import sim
from dryfit.device.storage import Block, block_of

_modules: dict[int, weakref.ref[torch.nn.Module]] = {}
optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def plain_tensors(item: Any) -> Iterator[torch.Tensor]:
    """The tensors that own memory inside containers and wrapper subclasses such as DTensor."""
    if isinstance(item, torch.Tensor):
        if hasattr(item, "__tensor_flatten__"):
            for name in item.__tensor_flatten__()[0]:
                yield from plain_tensors(getattr(item, name))
        elif item.layout is torch.strided and not torch._C._dispatch_keys(item).has(torch._C.DispatchKey.Python):
            yield item
    elif isinstance(item, dict | list | tuple):
        for part in item.values() if isinstance(item, dict) else item:
            yield from plain_tensors(part)


def assign(items: Iterable[Any], role: str) -> list[Block]:
    found = {}
    for tensor in plain_tensors(list(items)):
        block = block_of(tensor)
        if block is not None and block.allocation is not None:
            found[block.address] = block
            if block.allocation.role != "gathered_parameter":
                block.allocation.role = role
    return list(found.values())


def mark_gradient(parameter: torch.Tensor) -> None:
    assign([parameter.grad], "gradient")


def remember(module: torch.nn.Module) -> None:
    _modules[id(module)] = weakref.ref(module)


def find_modules() -> None:
    """Also find the modules that are never called, such as a moving average of the model."""
    for item in gc.get_objects():
        if issubclass(type(item), torch.nn.Module):
            remember(item)


def parameters() -> list[torch.Tensor]:
    found = {id(item): item for owned in _members("_parameters") for item in owned if item is not None}
    for optimizer in optimizers:
        found |= {id(item): item for group in optimizer.param_groups for item in group["params"]}
    return list(found.values())


def _members(kind: str) -> Iterator[Any]:
    for key, reference in list(_modules.items()):
        module = reference()
        if module is None:
            del _modules[key]
        else:
            yield vars(module).get(kind, {}).values()


def mark_gradients() -> None:
    assign([parameter.grad for parameter in parameters() if parameter.is_leaf], "gradient")


def mark_lasting() -> dict[str, int]:
    """Mark what lasts from step to step, and count what of it is on the device."""
    assign([item for owned in _members("_buffers") for item in owned], "buffer")
    state = assign([list(optimizer.state.values()) for optimizer in optimizers], "optimizer")
    weights = assign(parameters(), "parameter")
    return {"parameter_bytes": _on_device(weights), "optimizer_bytes": _on_device(state)}


def _on_device(blocks: list[Block]) -> int:
    return sum(
        block.nbytes
        for block in blocks
        if (not block.on_host or sim.kind == "cpu")
        and block.allocation is not None
        and block.allocation.role != "gathered_parameter"
    )

"""The one kernel that serves most operators: it allocates what the plan says and computes nothing."""

from typing import Any

import torch

from dryfit.device import roles, values, workspaces
from dryfit.device.callsite import Site
from dryfit.device.content import BLANK
from dryfit.device.indices import check_index
from dryfit.device.operators import Arguments, Keywords, Operator, replace, tensors_in
from dryfit.device.plans import Given, Plan, mixed_devices, plan_for
from dryfit.device.resizing import resize_tensor
from dryfit.device.state import sim
from dryfit.device.storage import Layout, book, enter_site, name_after_writer, new_tensor, settle
from dryfit.device.streams import note_launch
from dryfit.device.work import tally
from dryfit.trace import Allocation, Tag


def simulate(op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    given: list[torch.Tensor] = []
    return follow(plan_for(op, args, kwargs, given), op, args, kwargs, given, begin(op))


def begin(op: Operator) -> Site:
    """Note that an operator starts."""
    site = enter_site()
    tally.operators[op.name, sim.module, site.line, sim.phase] += 1
    tally.step.kernels += 1
    note_launch()
    return site


def follow(plan: Plan, op: Operator, args: Arguments, kwargs: Keywords, given: list[torch.Tensor], site: Site) -> Any:
    scratch, on_host = plan.scratch, plan.on_host
    held = take(scratch.before, op.name, site, on_host) if scratch else []
    try:
        for index, layout in plan.resized:
            resize_tensor(given[index], layout, op.name)
        fresh = [new_tensor(layout, op.name, site, on_host)[0] for layout in plan.fresh]
        if scratch:
            held += take(scratch.after, op.name, site, on_host)
            if scratch.library:
                workspaces.require(scratch.library, site)
            if scratch.unmodelled:
                sim.recorder.assume(site.where, scratch.unmodelled)
    finally:
        give_back(held, on_host)
    if not on_host or sim.kind == "cpu":
        tally.step.memory_bytes += plan.moved_bytes
        if plan.flops:
            tally.step.flops[plan.dtype_name] += plan.flops
    if op.written_parameters:
        if op.overwrites or op.random:
            name_after_writer(op.written(args, kwargs)[0], op.name)
    elif sim.phase in ("setup", "other") and torch.is_grad_enabled() and any(t.requires_grad for t in given):
        roles.assign(fresh, "activation")  # A forward pass that is written without modules.
    values.propagate(op, args, kwargs, given, fresh, plan.only_floats)

    if type(plan.result) is Layout:
        return fresh[0]
    new = iter(fresh)
    return replace(plan.result, (Layout, Given), lambda part: given[part.index] if type(part) is Given else next(new))


def take(sizes: list[int], name: str, site: Site, on_host: bool = False) -> list[Allocation]:
    """Allocate a kernel's temporaries."""
    held: list[Allocation] = []
    try:
        for nbytes in sizes:
            tag = Tag(name, (nbytes,), "uint8", sim.module, sim.phase, site.frames)
            held.append(book(nbytes, tag, "workspace", on_host))
    except torch.OutOfMemoryError:
        give_back(held, on_host)
        raise
    return held


def give_back(held: list[Allocation], on_host: bool = False) -> None:
    if held:
        settle()
        for allocation in reversed(held):
            (sim.recorder.free_host if on_host and sim.kind != "cpu" else sim.recorder.free)(allocation)


def foreach(op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    """Plan a list operator one element at a time: the lists differ, but their elements repeat."""
    lists = [item for item in args if isinstance(item, list) and item and isinstance(item[0], torch.Tensor)]
    if op.has_out or not lists:
        return simulate(op, args, kwargs)
    site = begin(op)
    if op.written_parameters and not any(map(values.is_known, args[0])):
        return _update_unknown(lists)
    results: list[torch.Tensor] = []
    for index in range(len(lists[0])):
        element = tuple(item[index : index + 1] if _is_per_element(item) else item for item in args)
        given: list[torch.Tensor] = []
        results += follow(plan_for(op, element, kwargs, given), op, element, kwargs, given, site) or []
    return None if op.written_parameters else results


def _is_per_element(item: Any) -> bool:
    # A one-dim host tensor is a list of scalars.
    return isinstance(item, list) or (isinstance(item, torch.Tensor) and item.is_cpu and item.dim() == 1)


def _update_unknown(lists: list[list[torch.Tensor]]) -> None:
    for group in zip(*lists, strict=True):
        if any(tensor.is_cpu != group[0].is_cpu and (tensor.dim() or group[0].is_cpu) for tensor in group):
            raise mixed_devices()
        tally.step.memory_bytes += group[0].nbytes * (len(group) + 1)


def fused_update(op: Operator, args: Arguments, kwargs: Keywords) -> None:
    """A fused optimizer, which writes its arguments and allocates nothing."""
    begin(op)
    written = op.written(args, kwargs)
    tally.step.memory_bytes += 2 * sum(tensor.nbytes for tensor in written)
    values.forget(written)


def unscale(op: Operator, args: Arguments, kwargs: Keywords) -> None:
    """GradScaler's overflow check. ``found_inf`` stays as it was."""
    sim.recorder.assume(begin(op).where, "gradients are taken to be finite, so GradScaler skips no step")
    values.forget(tensors_in(args[:1]))


def empty(op: Operator, args: Arguments, kwargs: Keywords) -> torch.Tensor:
    plan = plan_for(op, args, kwargs, [])
    device = kwargs.get("device")
    # PyTorch's own calls name the backend's index 0, whatever the rank's.
    if device is not None and not plan.on_host and (device.index or device.type == "cuda"):
        check_index(device.index)
    return blank(plan.fresh[0], op.name, plan.on_host, bool(kwargs.get("pin_memory")))


def blank(layout: Layout, name: str, on_host: bool, pinned: bool = False) -> torch.Tensor:
    tensor, block = new_tensor(layout, name, enter_site(), on_host, pinned)
    if not layout.is_float:
        block.content = BLANK
    return tensor

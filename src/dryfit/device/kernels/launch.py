"""The one way in which a kernel runs, whether it is an ATen operator, a collective, compiled or a library's own."""

from collections.abc import Callable, Sequence

import torch

from dryfit.device.compat.tensors import device_index, plain_tensors
from dryfit.device.core import streams, workspaces
from dryfit.device.core.callsite import Site
from dryfit.device.core.layout import Layout
from dryfit.device.core.scratch import RELEASE, RESULTS, Scratch
from dryfit.device.core.state import sim
from dryfit.device.core.storage import allocate, enter_site, free, new_tensor, record_frees
from dryfit.device.values.propagation import forget
from dryfit.trace import Allocation, Kernel, Tag
from dryfit.trace.events import HOST

Tensors = list[torch.Tensor]


def launch(
    name: str,
    reads: Sequence[torch.Tensor] = (),
    writes: Sequence[torch.Tensor] = (),
    results: Sequence[Layout] = (),
    scratch: Scratch | None = None,
    work: Sequence[Kernel] | None = None,
    *,
    on_host: bool = False,
    device: int | None = None,
    stream: int | None = None,
    site: Site | None = None,
    set_values: Callable[[Tensors], None] | None = None,
) -> Tensors:
    """Allocate a kernel's results and scratch, record it in the schedule, and return the results.

    Without `work`, it is taken to move each of its tensors through memory once. What it writes becomes unknown,
    unless `set_values(results)` knows better. By default it runs on the device of its first tensor.
    """
    site = site or enter_site()
    if on_host:
        device = HOST
    elif device is None:
        device = _device_of([*writes, *reads])
    if sim.unrecorded:
        scratch, work = None, ()
    else:
        sim.operators[name, sim.module, site.line, sim.phase] += 1
    if scratch is None:
        fresh = [new_tensor(layout, name, site, device)[0] for layout in results]
    else:
        fresh = _allocate_with_scratch(name, results, scratch, site, device)
    if work is None:
        work = [_moving(name, [*reads, *writes, *fresh], on_host)]
    for kernel in work:
        streams.enqueue(kernel, sim.stream if stream is None else stream)
    if not on_host or sim.target.is_host:
        sim.device_uses += 1
        sim.last_use = site.frames
    if set_values is not None:
        set_values(fresh)
    elif writes:
        forget([*plain_tensors(list(writes))])
    return fresh


def _device_of(tensors: Tensors) -> int:
    return next((device_index(tensor) for tensor in tensors if not tensor.is_cpu), sim.device_index)


def _moving(name: str, tensors: Tensors, on_host: bool) -> Kernel:
    distinct = {id(tensor): tensor for tensor in plain_tensors(tensors)}
    nbytes = sum(tensor.nbytes for tensor in distinct.values())
    return Kernel(name, "host" if on_host and not sim.target.is_host else "memory", nbytes=nbytes)


def _allocate_with_scratch(name: str, results: Sequence[Layout], scratch: Scratch, site: Site, device: int) -> Tensors:
    fresh: Tensors = []
    held: list[Allocation] = []
    try:
        for step in scratch.steps if RESULTS in scratch.steps else (RESULTS, *scratch.steps):
            if step == RESULTS:
                fresh = [new_tensor(layout, name, site, device)[0] for layout in results]
            elif step == RELEASE:
                release_scratch([held.pop()])
            else:
                held.append(take_scratch(int(step), name, site, device))  # A saved run holds no Copy.
        if scratch.library:
            workspaces.require(scratch.library, site, device)
        if scratch.unmodelled:
            sim.recorder.assume(site.where, scratch.unmodelled)
        if scratch.doubt:
            # Kernels run one at a time, so they are one cause, of which the largest amount counts.
            sim.recorder.doubt("kernel workspaces that are estimated or not modelled", scratch.doubt)
    finally:
        release_scratch(held)
    return fresh


def take_scratch(nbytes: int, name: str, site: Site, device: int | None = None) -> Allocation:
    """Memory that no tensor owns. Scratch that outlives its launch, as a collective's does, is taken with this."""
    tag = Tag(name, (nbytes,), "uint8", sim.module, sim.phase, site.frames)
    return allocate(nbytes, tag, "workspace", sim.device_index if device is None else device)


def release_scratch(held: Sequence[Allocation]) -> None:
    if held:
        record_frees()
        for allocation in reversed(held):
            free(allocation)

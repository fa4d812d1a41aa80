"""What a rank asks its device to do, in the order of asking: launches, waits between streams and host syncs."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from dryfit.trace.events import PHASE, Phase

# The subject of LAUNCH is a Kernel, and that of PHASE a Phase. The others name a device event by its number:
# RECORD puts it in a stream, WAIT makes a stream wait for it, and SYNC makes the host wait for it.
# A SYNC without an event waits for its stream.
LAUNCH, RECORD, WAIT, SYNC = "launch", "record", "wait", "sync"
# Entry(REPEAT, start, stop) stands for schedule[start:stop], which holds no REPEAT and no PHASE.
REPEAT = "repeat"
EVERY_STREAM = -1
_ACTIONS = (LAUNCH, RECORD, WAIT, SYNC, PHASE, REPEAT)
_NO_EVENT = -1
_SHORTEST_REPEAT = 16


class Kernel(NamedTuple):
    """The work of one launch.

    `kind` is matmul, attention, convolution, memory (bound by bandwidth), to_host, to_device, collective, or host
    (work that the CPU does itself).
    """

    name: str
    kind: str = "memory"
    flops: int = 0
    nbytes: int = 0  # read and written; for a collective, the whole buffer
    dtype: str = ""
    # Of a product: batch, M, N, K. Of attention: all heads, queries, keys, head size. Else see `variant`.
    dims: tuple[int, ...] = ()
    # Of a product: tf32 or unaligned, or +align4 or +align16 for the bytes to which its rows are aligned.
    # Of attention: flash, cudnn, efficient..., perhaps with +dropout. Of a collective: host. Of the host: python, for
    # a dispatch through Python. Else list or lookup, with how many tensors or indices in `dims`; rows, with their
    # count, width and reads; or strided, with its elements and perhaps how many it reads across their rows.
    variant: str = ""
    issued_by: str = "eager"  # or compiled, or graph
    group: Sequence[int] = ()  # a collective's global ranks, as a range where they are evenly spaced
    peer: int = -1  # the global rank at the other end of a send or receive


class Entry(NamedTuple):
    action: str
    stream: int
    subject: Any
    module: str = ""


def evenly_spaced(ranks: Sequence[int]) -> Sequence[int]:
    """A range if there is one for `ranks`, since a group may have thousands of members."""
    step = ranks[1] - ranks[0] if len(ranks) > 1 else 1
    spaced = range(ranks[0], ranks[0] + step * len(ranks), step) if ranks else ()
    return spaced if list(spaced) == list(ranks) else tuple(ranks)


def repetition_of(schedule: list[Entry], start: int, stop: int) -> list[Entry]:
    """A few entries that stand for `schedule[start:stop]`."""
    entries: list[Entry] = []
    for is_mark, run in groupby(range(start, stop), key=lambda index: schedule[index].action in (PHASE, REPEAT)):
        indexes = list(run)
        is_copied = is_mark or len(indexes) < _SHORTEST_REPEAT
        entries += schedule[indexes[0] : indexes[-1] + 1] if is_copied else [Entry(REPEAT, indexes[0], indexes[-1] + 1)]
    return entries


def last_step(schedule: list[Entry]) -> list[Entry]:
    """The entries of the last whole optimizer step, or all of them if there was none."""
    phases = [(index, entry.subject) for index, entry in enumerate(schedule) if entry.action == PHASE]
    ends = [index for (_, before), (index, after) in pairwise(phases) if after.step > before.step]
    return schedule[([0, *ends])[-2] : ends[-1]] if ends else schedule


def count_work(entries: Sequence[Entry], schedule: Sequence[Entry] = ()) -> dict[str, Any]:
    """The totals of some launches, as the `work` of a summary. Their repeats point into `schedule`."""
    flops: Counter[str] = Counter()
    moved: Counter[str] = Counter()
    collectives: Counter[tuple[str, int, int, int]] = Counter()
    launches = Counter(entry.subject for entry in entries if entry.action == LAUNCH)
    repeats = Counter((entry.stream, entry.subject) for entry in entries if entry.action == REPEAT)
    for (start, stop), times in repeats.items():
        for entry in schedule[start:stop]:
            if entry.action == LAUNCH:
                launches[entry.subject] += times
    for kernel, count in launches.items():
        if kernel.kind == "collective":
            collectives[kernel.name, len(kernel.group), abs(kernel.group[1] - kernel.group[0]), kernel.nbytes] += count
        elif kernel.kind != "host":
            moved[kernel.kind if kernel.kind in ("to_host", "to_device") else "memory"] += kernel.nbytes * count
            if kernel.flops:
                flops[kernel.dtype] += kernel.flops * count
    return {
        "flops": dict(flops),
        "kernels": sum(count for kernel, count in launches.items() if kernel.variant != "python") - collectives.total(),
        **{f"{name}_bytes": moved[name] for name in ("memory", "to_host", "to_device")},
        "collectives": [
            {"op": op, "group_size": size, "group_stride": stride, "bytes": nbytes * count, "count": count}
            for (op, size, stride, nbytes), count in collectives.items()
        ],
    }


def encode_schedule(schedule: list[Entry]) -> dict[str, Any]:
    """Tables of the distinct kernels, phases and modules, and four numbers for each entry."""
    kernels: dict[Kernel, int] = {}
    phases: dict[Phase, int] = {}
    modules: dict[str, int] = {}
    numbers: list[int] = []
    for action, stream, subject, module in schedule:
        if action == LAUNCH:
            subject = kernels.setdefault(subject, len(kernels))
        elif action == PHASE:
            subject = phases.setdefault(subject, len(phases))
        elif subject is None:
            subject = _NO_EVENT
        numbers += _ACTIONS.index(action), stream, subject, modules.setdefault(module, len(modules))
    return {
        "kernels": [_encode_kernel(kernel) for kernel in kernels],
        "phases": [phase._asdict() for phase in phases],
        "modules": list(modules),
        "entries": numbers,
    }


def _encode_kernel(kernel: Kernel) -> dict[str, Any]:
    group = kernel.group
    members = {"start": group.start, "stop": group.stop, "step": group.step} if isinstance(group, range) else [*group]
    # The viewer's unpickler reads no long integers.
    return kernel._asdict() | {"flops": float(kernel.flops), "dims": [*map(int, kernel.dims)], "group": members}


def decode_schedule(snapshot: dict[str, Any]) -> list[Entry]:
    """The schedule of a saved rank, without its allocations. It is empty where none was saved."""
    saved = snapshot.get("schedule")
    if saved is None:
        return []
    tables: dict[str, list[Any]] = {
        LAUNCH: [_decode_kernel(row) for row in saved["kernels"]],
        PHASE: [Phase(**row) for row in saved["phases"]],
    }
    modules, numbers = saved["modules"], iter(saved["entries"])
    schedule = []
    for code, stream, subject, module in zip(numbers, numbers, numbers, numbers, strict=True):
        action = _ACTIONS[code]
        subject = tables[action][subject] if action in tables else None if subject == _NO_EVENT else subject
        schedule.append(tuple.__new__(Entry, (action, stream, subject, modules[module])))  # half the time of Entry()
    return schedule


def _decode_kernel(row: dict[str, Any]) -> Kernel:
    group = row["group"]
    members = range(group["start"], group["stop"], group["step"]) if isinstance(group, dict) else tuple(group)
    known = {name: row[name] for name in Kernel._fields if name in row}
    known |= {"flops": int(row["flops"]), "dims": tuple(row["dims"]), "group": members}
    return Kernel(**known)

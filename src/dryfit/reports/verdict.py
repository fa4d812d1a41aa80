"""The sentences that the terminal and the page share: the verdict, its cause and what to do next."""

import shlex
from pathlib import Path

from dryfit.allocator import parse_alloc_conf
from dryfit.reports.results import Rank, Run
from dryfit.trace.units import format_bytes

EXPANDABLE = "expandable_segments:True"
# What the role is called in a sentence, and what makes it smaller.
REMEDIES = {
    "activation": ("activations", "activation checkpointing, a smaller micro-batch or context parallelism"),
    "temporary": ("temporaries", "a smaller micro-batch or a chunked loss"),
    "optimizer": ("optimizer state", "sharding over more devices, offload or a lighter optimizer"),
    "parameter": ("parameters", "sharding over more devices or offload"),
    "gradient": ("gradients", "sharding over more devices, offload or LoRA"),
    "gathered_parameter": ("gathered parameters", "resharding after forward, less prefetch or tensor parallelism"),
    "communication": ("communication buffers", "less prefetch or smaller sharded units"),
}


def headline(run: Run) -> str:
    rank = run.worst
    on = f" {run.device.name}" if run.device else ""
    if rank.ended == "oom":
        return f"Does not fit{on}: ran out of memory, at least {format_bytes(-(rank.headroom_bytes or 0))} short"
    if rank.headroom_bytes is None:
        reserved = format_bytes(rank.peak_reserved_bytes)
        return f"Ran, reserving {reserved} at most" if rank.fits else f"Reserves {reserved} at most"
    if rank.fits:
        return f"Fits{on} with {format_bytes(rank.headroom_bytes)} to spare"
    return f"Does not fit{on}: {format_bytes(-rank.headroom_bytes)} short"


def scope(run: Run) -> str:
    """Which ranks and steps the figures cover."""
    if run.source == "snapshot":
        devices = f"the fullest of {len(run.ranks)} devices is" if len(run.ranks) > 1 else "device"
        return f"Real CUDA snapshot, {devices} {run.worst_rank}."
    verb = "measured" if run.source == "measured" else "simulated"
    steps = run.worst.steps
    length = "" if steps is None else f"{steps} optimizer step{'s' * (steps != 1)} {verb}. "
    if not run.ranks_left_out:
        many = len(run.ranks) > 1
        return f"{length}Rank {run.worst_rank} is the worst of all {len(run.ranks)}." if many else length.strip()
    left_out = f"{run.ranks_left_out:,} of {run.world_size:,} ranks {'was' if run.ranks_left_out == 1 else 'were'}"
    shown = f"is the worst of the {len(run.ranks)} here" if len(run.ranks) > 1 else "is shown"
    note = f" ({run.ranks_note.rstrip('.')})" if run.ranks_note else ""
    return f"{length}Rank {run.worst_rank} {shown}; {left_out} not {verb}{note}."


def warnings(run: Run) -> list[str]:
    rank, found = run.worst, []
    if rank.fits and rank.flushes:
        found.append(
            f"It fits only because the allocator flushes its cache ({_times(rank.flushes)}), which stalls the device. "
            f"Tensors alone leave {format_bytes((rank.usable_bytes or 0) - rank.peak_active_bytes)}."
        )
    if rank.failed_requests and rank.ended != "oom":
        found.append(f"It ran out of memory {_times(rank.failed_requests)} and carried on.")
    growing = max((other for other in run.ranks if other.growth), key=_growth_per_step, default=None)
    if growing is not None:
        first, others = growing.growth[0], len(growing.growth) - 1
        more = f"; more from {others} other line{'s' * (others > 1)}" if others else ""
        held = f", likely kept by {first.held_at}" if first.held_at else ""
        on = f" on rank {growing.rank}" if len(run.ranks) > 1 else ""
        found.append(
            f"{first.memory.capitalize()} memory grows every step{on}: {format_bytes(first.bytes_per_step)} "
            f"from {first.where}{held}{more}. A longer run may need more than is shown."
        )
    return found


def largest_cause(rank: Rank) -> str | None:
    """For a rank that does not fit."""
    if rank.fits is not False:
        return None
    role, size = max(rank.at_peak.items(), key=lambda item: item[1], default=("", 0))
    tips_over = f"{format_bytes(rank.fragmentation_bytes)} is reserved but unusable, and the tensors alone would fit."
    if rank.overhead_bytes > rank.peak_reserved_bytes:
        return f"Largest cause: the context and communicators, {format_bytes(rank.overhead_bytes)} by estimate."
    if role == "unknown":
        top = rank.largest[0]
        cause = f"Largest cause: {format_bytes(top.bytes)} allocated at {top.where}."
    else:
        name, remedy = REMEDIES.get(role, (f"{role} tensors", ""))
        if role == "temporary" and rank.peak_phase == "optimizer":
            remedy = "a fused optimizer, which needs none"
        share = size / max(rank.peak_allocated_bytes, 1)
        cause = f"Largest cause: {name}, {format_bytes(size)} ({share:.0%} of the peak)."
        cause += f" Try {remedy}." if remedy else ""
    return f"{cause} Fragmentation tips it over: {tips_over}" if _only_fragmented(rank) else cause


def next_commands(run: Run, given: str | None = None, offer_page: bool = True) -> list[str]:
    commands = [given] if given else []
    if run.path is None:
        return commands
    path, rank = typed_path(run.path), run.worst
    if (_only_fragmented(rank) or (rank.fits and rank.flushes)) and not parse_alloc_conf(rank.alloc_conf).expandable:
        commands.append(f"dryfit replay {path} --alloc-conf {EXPANDABLE}")
    if run.fits is False and not given and run.job and run.job.get("model"):
        commands.append("dryfit plan JOB.yaml  # this run's job file, or its --model and other options")
    if run.fits is None and run.device is None and rank.replay:
        settings = f" --alloc-conf {shlex.quote(rank.alloc_conf)}" if rank.alloc_conf else ""
        commands.append(f"dryfit replay {path}{settings} --gpu h100-80gb  # or another device, for a verdict")
    if offer_page and not rank.replay:
        page = Path(run.path) / "report.html" if Path(run.path).is_dir() else "report.html"
        commands.append(f"dryfit report {path} --html {typed_path(page)}")
    return commands


def typed_path(path: str | Path) -> str:
    """As one would type it in the current folder."""
    path = Path(path)
    return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))


def _only_fragmented(rank: Rank) -> bool:
    usable = rank.usable_bytes
    return rank.fits is False and rank.ended != "oom" and usable is not None and rank.peak_active_bytes <= usable


def _growth_per_step(rank: Rank) -> int:
    return sum(growth.bytes_per_step for growth in rank.growth)


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"

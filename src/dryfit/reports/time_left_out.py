"""What a predicted step time guesses or does not model, as phrases for the result."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from dryfit.job.devices import DeviceSpec
from dryfit.timing import Step
from dryfit.timing.kernels import HOST_MEMORY_GBPS
from dryfit.trace.schedule import LAUNCH, Entry, Kernel

ALWAYS = ("data loading", "stragglers", "lowered power limits", "the script's own Python")
_NAMES_SHOWN = 3
_LARGE_BYTES = 1 << 20
# Solvers take milliseconds even on small matrices. The others do much more than read their input once.
_SOLVERS = re.compile(r"_?linalg_(?!vector_norm|cross)|cholesky|triangular_solve|geqrf|ormqr")
_MANY_PASSES = re.compile(
    r"_fft_|_[cp]dist|sort|topk|kthvalue|(nan)?median|mode|_?unique|_ctc_loss|grid_sampler|multin"
)
_GENERATED = re.compile(r"triton_(poi|red|per|for)_")


def of_schedule(
    settings: dict[str, Any], slowest: Step, steps: Mapping[int, Step], schedule: Sequence[Entry]
) -> list[str]:
    left_out = []
    if slowest.number == 0:
        left_out.append("the steady state (only the first step ran)")
    large = [entry.subject for entry in schedule if entry.action == LAUNCH and entry.subject.nbytes > _LARGE_BYTES]
    if any(kernel.variant == "host" for kernel in large):
        left_out.append("collectives of host tensors")
    if slowest.host > 0.05 * slowest.seconds and any(kernel.kind == "host" for kernel in large):
        left_out.append(f"your host's own speed (its work is timed at {HOST_MEMORY_GBPS} GB/s)")
    collectives = (each.kernel for step in steps.values() for each in step.launches.of_kind("collective"))
    senders = {kernel.peer for kernel in collectives if kernel.name == "recv"}
    all_are_here = settings.get("ranks") in ("auto", "all") and len(steps) > 1
    if senders - set(steps) and not all_are_here:
        left_out.append("waiting for the ranks that send to these, and so a pipeline's bubble")
    return left_out


def of_hardware(kernels: Sequence[Kernel], device: DeviceSpec) -> list[str]:
    assert device.link and device.network
    left_out = ["this card's own efficiency (its rates are scaled from another's)"] if device.has_scaled_rates else []
    groups = {kernel.group for kernel in kernels if kernel.kind == "collective" and kernel.variant != "host"}
    by_node = [Counter(member // device.devices_per_node for member in group) for group in groups]
    measured = max(size for tables in device.link.microseconds.values() for size in tables)
    if any(max(counts.values()) > measured for counts in by_node):
        left_out.append(f"how more than {measured} devices share a node's links (which can be several times slower)")
    if any(len(counts) > 1 for counts in by_node):
        left_out.append(f"your cluster's own network (it is timed at {device.network.gbps:.3g} GB/s for each device)")
    return left_out


def of_kernels(kernels: Sequence[Kernel]) -> list[str]:
    left_out = []
    if names := list(dict.fromkeys(filter(None, map(_unknown_arithmetic, kernels)))):
        more = f" and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else ""
        left_out.append(
            f"the arithmetic of kernels that are timed only by their bytes ({', '.join(names[:_NAMES_SHOWN])}{more})"
        )
    if any(kernel.name.startswith("aten._thnn_fused_") for kernel in kernels):
        left_out.append("what cuDNN saves by fusing an RNN's cells")
    return left_out


def _unknown_arithmetic(kernel: Kernel) -> str:
    """The kernel's short name if it may take far longer than its bytes do, as a hand-written one may."""
    if kernel.kind != "memory" or _GENERATED.match(kernel.name):
        return ""
    is_notable = kernel.nbytes > _LARGE_BYTES
    if not kernel.name.startswith("aten."):
        return kernel.name.removesuffix(".default") if is_notable else ""
    name = kernel.name.split(".")[1]
    return name.lstrip("_") if _SOLVERS.match(name) or (is_notable and _MANY_PASSES.match(name)) else ""

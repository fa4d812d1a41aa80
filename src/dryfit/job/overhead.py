"""Device memory that PyTorch's allocator never sees. docs/devices.md gives the source of each figure."""

from typing import NamedTuple

from dryfit.job.devices import MIB, DeviceSpec


class _Mebibytes(NamedTuple):
    context: int
    first_communicator: int
    further_communicator: int


_AMPERE = _Mebibytes(500, 630, 230)
_HOPPER = _Mebibytes(700, 1350, 345)
_PCIE = _Mebibytes(500, 70, 25)
_ASCEND = _Mebibytes(370, 400, 400)
_FASTEST_PCIE_GBPS = 64


def estimate_overhead(device: DeviceSpec, communicators: int) -> tuple[int, str]:
    """Bytes, and a sentence that says how they were arrived at."""
    if device.kind == "cpu":
        return 0, "none on a CPU"
    if device.kind == "npu":
        sizes = _ASCEND
    elif device.link_gbps <= _FASTEST_PCIE_GBPS:
        sizes = _PCIE
    else:
        sizes = _HOPPER if device.capability >= (9, 0) else _AMPERE
    buffers = sizes.first_communicator + (communicators - 1) * sizes.further_communicator if communicators else 0
    context, library = ("runtime", "HCCL") if device.kind == "npu" else ("CUDA context", "NCCL")
    parts = f"{context} {sizes.context} MiB"
    if communicators:
        parts += f", {communicators} {library} communicator{'s' * (communicators > 1)} {buffers} MiB"
    return (sizes.context + buffers) * MIB, f"{parts}; from published logs, override with dry_run.overhead"

"""Device memory that PyTorch's allocator never sees. docs/devices.md gives the sources."""

from dryfit.job.devices import MIB, DeviceSpec


def estimate_overhead(device: DeviceSpec, communicators: int) -> tuple[int, str]:
    """Bytes, and a sentence that says how they were arrived at."""
    if device.kind == "cpu":
        return 0, "none on a CPU"
    context, each = 520, 400
    text = f"estimate: {context} MiB of context + {communicators} x {each} MiB per communicator"
    return (context + communicators * each) * MIB, text

"""The device catalogue. docs/devices.md gives the source of each figure."""

import re
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Literal

from dryfit.job.problems import KeyProblem, shown
from dryfit.job.sections import CustomDevice

MIB, GIB = 2**20, 2**30


@dataclass(frozen=True)
class DeviceSpec:
    name: str
    marketing_name: str
    memory_bytes: int  # what the driver reports as total, which is less than the name says
    capability: tuple[int, int]
    multiprocessors: int
    # Peak rates from data sheets, dense and one way. Only the planner's estimate reads them.
    half_tflops: float
    float32_tflops: float
    memory_gbps: float
    link_gbps: float
    network_gbps: float
    host_gbps: float
    devices_per_node: int = 8
    kind: Literal["cuda", "npu", "cpu"] = "cuda"

    @property
    def max_threads_per_multiprocessor(self) -> int:
        if self.capability == (7, 5):
            return 1024
        return 1536 if self.capability in ((8, 6), (8, 7), (8, 9)) or self.capability >= (11, 0) else 2048


_DEVICES = (
    DeviceSpec("a100-40gb", "NVIDIA A100-SXM4-40GB", 42_298_834_944, (8, 0), 108, 312, 19.5, 1555, 300, 25, 32),
    DeviceSpec("a100-80gb", "NVIDIA A100-SXM4-80GB", 81_039 * MIB, (8, 0), 108, 312, 19.5, 2039, 300, 25, 32),
    DeviceSpec("h100-80gb", "NVIDIA H100 80GB HBM3", 81_089 * MIB, (9, 0), 132, 989, 67, 3350, 450, 50, 64),
    DeviceSpec("h100-94gb", "NVIDIA H100", 95 * GIB, (9, 0), 132, 989, 67, 2400, 450, 50, 64),
    DeviceSpec("h200", "NVIDIA H200", 143_155 * MIB, (9, 0), 132, 989, 67, 4800, 450, 50, 64),
    DeviceSpec("b200", "NVIDIA B200", 182_631 * MIB, (10, 0), 148, 2250, 80, 8000, 900, 50, 64),
    DeviceSpec("l4", "NVIDIA L4", 22_559 * MIB, (8, 9), 58, 121, 30.3, 300, 32, 12.5, 32),
    DeviceSpec("rtx-4090", "NVIDIA GeForce RTX 4090", 24_084 * MIB, (8, 9), 128, 165, 82.6, 1008, 32, 12.5, 32),
    # An NPU has no compute capability; this one selects the CUDA rules that the simulation borrows.
    DeviceSpec("ascend-910b", "Ascend910B", 62_423 * MIB, (8, 0), 24, 313, 82, 1600, 196, 25, 32, kind="npu"),
)
CATALOGUE = {device.name: device for device in _DEVICES}
DEFAULT_NPU = "ascend-910b"
_ALIASES = {"h100": "h100-80gb", "4090": "rtx-4090", "910b": "ascend-910b"}


def _squeezed(name: str) -> str:
    return re.sub(r"nvidia|geforce|[-_\s]", "", name.lower()).removesuffix("b")


def find_device(name: str, key: str = "dry_run.gpu") -> DeviceSpec:
    """The catalogue's device of that name, whatever its letter case and separators."""
    names = {_squeezed(device.marketing_name): device.name for device in _DEVICES}
    names |= {_squeezed(word): known for word, known in [*zip(CATALOGUE, CATALOGUE, strict=True), *_ALIASES.items()]}
    wanted = _squeezed(name)
    if wanted in names:
        return CATALOGUE[names[wanted]]
    close = [known for known in CATALOGUE if wanted and _squeezed(known).startswith(wanted)]
    close = close or [names[word] for word in get_close_matches(wanted[:80], names, n=1)]
    hint = f" Did you mean {' or '.join(close)}?" if close else ""
    raise KeyProblem(
        key,
        f"{shown(name)} is not a known device.{hint} Known: {', '.join(CATALOGUE)}. "
        "Describe another as {name: my-card, memory: 48GiB, capability: 8.9}.",
    )


def resolve_device(gpu: str | CustomDevice, npu: bool = False) -> DeviceSpec:
    if isinstance(gpu, str):
        return find_device(gpu)
    if gpu.like is None and gpu.memory is None:
        raise KeyProblem("dry_run.gpu", "a described device needs `memory`, or `like` with a known device's name.")
    if gpu.memory == 0:
        raise KeyProblem("dry_run.gpu.memory", "must be more than 0.")
    if gpu.like is not None:
        base = find_device(gpu.like, "dry_run.gpu.like")
    else:
        base = CATALOGUE[DEFAULT_NPU] if npu else _nearest_in_capability(gpu.capability or (9, 0))
    changes = gpu.model_dump(exclude={"like", "name", "memory"}, exclude_none=True)
    name = gpu.name or (f"{base.name} (changed)" if gpu.like else "custom")
    marketing_name = gpu.name or (base.marketing_name if gpu.like else name)
    memory_bytes = gpu.memory or base.memory_bytes
    return replace(base, name=name, marketing_name=marketing_name, memory_bytes=memory_bytes, **changes)


def _nearest_in_capability(capability: tuple[int, int]) -> DeviceSpec:
    def distance(device: DeviceSpec) -> tuple[int, int]:
        return abs(device.capability[0] - capability[0]), abs(device.capability[1] - capability[1])

    return min((device for device in _DEVICES if device.kind == "cuda"), key=distance)

"""Finds a device by its name, file or description. The built-in ones are the files in hardware/devices."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cache
from typing import Any, Literal

from pydantic import ValidationError

from dryfit.job.device_file import (
    CustomDevice,
    Description,
    Link,
    Network,
    Overhead,
    Rates,
    built_in,
    is_device_file,
    merged,
)
from dryfit.job.problems import KeyProblem, shown

MIB, GIB = 2**20, 2**30
DEFAULT_NPU = "ascend-910b"
_NAMES = ("a100-40gb", "a100-80gb", "h100-80gb", "h100-94gb", "h200", "b200", "l4", "rtx-4090", DEFAULT_NPU)
_ALIASES = {"h100": "h100-80gb", "4090": "rtx-4090", "910b": "ascend-910b"}
# Lends its shares of the data sheet's peaks to a device of which only the peaks are known.
_LENDER = "a100-80gb"
# The measured rates that move with each figure of the data sheet.
_FOLLOWERS = {
    "half_tflops": ("half", "half_unaligned", "float8", "tf32", "forward", "backward"),
    "float32_tflops": ("float32", "float64", "strided_gelements"),
    "memory_gbps": ("memory_gbps",),
    "host_gbps": ("host_gbps",),
}


@dataclass(frozen=True)
class DeviceSpec:
    name: str
    marketing_name: str
    memory_bytes: int  # what the driver reports as total, which is less than the name says
    capability: tuple[int, int]
    multiprocessors: int
    # Peak rates from data sheets, dense and one way.
    half_tflops: float
    float32_tflops: float
    memory_gbps: float
    link_gbps: float
    network_gbps: float
    host_gbps: float
    devices_per_node: int = 8
    kind: Literal["cuda", "npu", "cpu"] = "cuda"
    # Measured figures. A device has rates, a link and a network, or none of them and so no step time.
    overhead: Overhead | None = None
    blas_workspace: int | None = None
    rates: Rates | None = None
    link: Link | None = field(default=None, hash=False)
    network: Network | None = field(default=None, hash=False)
    has_scaled_rates: bool = field(default=False, compare=False)  # from another card's, by the data sheets' peaks

    @property
    def has_rates(self) -> bool:
        """Whether a run on this device gets a step time."""
        return self.rates is not None and self.kind != "cpu"

    @property
    def max_threads_per_multiprocessor(self) -> int:
        if self.capability == (7, 5):
            return 1024
        return 1536 if self.capability in ((8, 6), (8, 7), (8, 9)) or self.capability >= (11, 0) else 2048


class _Catalogue(Mapping[str, DeviceSpec]):
    """Reads a file only when its device is asked for, so that a command starts quickly."""

    def __getitem__(self, name: str) -> DeviceSpec:
        if name not in _NAMES:
            raise KeyError(name)
        return _built_in_spec(name)

    def __iter__(self) -> Iterator[str]:
        return iter(_NAMES)

    def __len__(self) -> int:
        return len(_NAMES)


CATALOGUE = _Catalogue()


def find_device(name: str, key: str = "dry_run.gpu") -> DeviceSpec:
    """The device in that file, or the built-in one of that name, whatever its letter case and separators."""
    if not is_device_file(name):
        return _built_in_spec(_built_in_name(name, key))
    try:
        return resolve_device(CustomDevice(like=name))
    except ValidationError as error:
        raise KeyProblem(key, error.errors()[0]["msg"].removeprefix("Value error, ")) from None


def resolve_device(gpu: str | CustomDevice, npu: bool = False) -> DeviceSpec:
    if isinstance(gpu, str):
        return find_device(gpu)
    if gpu.like is None and gpu.memory is None:
        raise KeyProblem("dry_run.gpu", "a described device needs `memory`, or `like` with a known device's name.")
    if gpu.memory == 0:
        raise KeyProblem("dry_run.gpu.memory", "must be more than 0.")
    if gpu.like is not None:
        base = _figures(_built_in_name(gpu.like, "dry_run.gpu.like"))
    else:
        base = _figures(DEFAULT_NPU if npu or gpu.kind == "npu" else _nearest_in_capability(gpu.capability or (9, 0)))
    given = _with_interconnects(gpu)
    name = gpu.name or (f"{base['name']} (changed)" if gpu.like else "custom")
    names = {"name": name, "marketing_name": gpu.name or (base["marketing_name"] if gpu.like else name)}
    figures = merged({**base, **_inherited_rates(base, given), **names}, given)
    # Another card's speed must not be passed off as this one's.
    states_speed = gpu.rates or (gpu.half_tflops and (gpu.like or gpu.memory_gbps))
    if not states_speed and not (gpu.like and "rates" in base):
        figures |= {"rates": None, "link": None, "network": None}
    is_scaled = not gpu.rates and bool(gpu.half_tflops or gpu.float32_tflops or gpu.memory_gbps)
    return _spec(figures | {"has_scaled_rates": is_scaled})


def _squeezed(name: str) -> str:
    return re.sub(r"nvidia|geforce|[-_\s]", "", name.lower()).removesuffix("b")


def _built_in_name(name: str, key: str) -> str:
    wanted = _squeezed(name)
    names = {_squeezed(word): known for word, known in [*zip(CATALOGUE, CATALOGUE, strict=True), *_ALIASES.items()]}
    if wanted not in names:
        names = {_squeezed(_description(known).marketing_name or known): known for known in CATALOGUE} | names
    if wanted in names:
        return names[wanted]
    close = [known for known in CATALOGUE if wanted and _squeezed(known).startswith(wanted)]
    close = close or [names[word] for word in get_close_matches(wanted[:80], names, n=1)]
    hint = f" Did you mean {' or '.join(close)}?" if close else ""
    raise KeyProblem(
        key,
        f"{shown(name)} is not a known device.{hint} Known: {', '.join(CATALOGUE)}. "
        "Describe another as {name: my-card, memory: 48GiB, capability: 8.9}, or in a .yaml file.",
    )


def _nearest_in_capability(capability: tuple[int, int]) -> str:
    def distance(device: DeviceSpec) -> tuple[int, int]:
        return abs(device.capability[0] - capability[0]), abs(device.capability[1] - capability[1])

    return min((device for device in CATALOGUE.values() if device.kind == "cuda"), key=distance).name


def _description(name: str) -> CustomDevice:
    return built_in("devices", name, CustomDevice)


@cache
def _figures(name: str) -> dict[str, Any]:
    return _with_interconnects(_description(name))


@cache
def _built_in_spec(name: str) -> DeviceSpec:
    return _spec(_figures(name))


def _with_interconnects(gpu: CustomDevice) -> dict[str, Any]:
    link = built_in("links", gpu.link, Link) if isinstance(gpu.link, str) else gpu.link
    network = built_in("networks", gpu.network, Network) if isinstance(gpu.network, str) else gpu.network
    return gpu.model_copy(update={"link": link, "network": network}).model_dump(exclude_none=True)


def _spec(figures: dict[str, Any]) -> DeviceSpec:
    parts: dict[str, type[Description]] = {"overhead": Overhead, "rates": Rates, "link": Link, "network": Network}
    measured: dict[str, Any] = {
        name: model.model_validate(figures[name]) for name, model in parts.items() if figures.get(name)
    }
    plain = {name: value for name, value in figures.items() if name not in ("like", "memory", "sources", *parts)}
    return DeviceSpec(memory_bytes=figures["memory"], **plain, **measured)


def _inherited_rates(base: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The base's measured figures, each scaled by as much as its data-sheet peak differs."""
    lender = base if "rates" in base else _figures(_LENDER)

    def ratio(peak: str) -> float:
        return given.get(peak, base[peak]) / lender[peak]

    ratios = {rate: ratio(peak) for peak, rates in _FOLLOWERS.items() for rate in rates}

    def scaled(rates: dict[str, Any]) -> dict[str, Any]:
        return {
            name: scaled(value) if isinstance(value, dict) else value * ratios.get(name, 1)
            for name, value in rates.items()
        }

    def stretched(times: dict[int, float]) -> dict[int, float]:
        latency = min(times.values())
        return {nbytes: latency + (time - latency) / ratio("link_gbps") for nbytes, time in times.items()}

    tables = {
        operation: {size: stretched(times) for size, times in by_size.items()}
        for operation, by_size in lender["link"]["microseconds"].items()
    }
    return {
        "rates": scaled(lender["rates"]),
        "link": {**lender["link"], "microseconds": tables},
        "network": {**lender["network"], "gbps": lender["network"]["gbps"] * ratio("network_gbps")},
    }

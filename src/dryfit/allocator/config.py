"""Reads a PYTORCH_ALLOC_CONF string by PyTorch's own rules (c10/core/AllocatorConfig.cpp)."""

import re
import sys
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

from dryfit.errors import InputError

MIB = 1 << 20
UNLIMITED = sys.maxsize
INTERVALS = 16  # roundup_power2_divisions has one entry per power of two from 1 MiB to 32 GiB

SIZES = {
    "large_segment_size_mb": "large_segment",
    "max_split_size_mb": "max_split",
    "max_non_split_rounding_mb": "max_non_split_rounding",
    "pinned_max_round_threshold_mb": "pinned_max_round",
    "pinned_max_cached_size_mb": "pinned_max_cached",
}
# These change speed or error handling, and no size.
NEUTRAL_SWITCHES = (
    "graph_capture_record_stream_reuse",
    "pinned_free_catch_all",
    "pinned_use_background_threads",
    "pinned_use_cuda_host_register",
    "pinned_use_hip_host_register",
    "release_lock_on_cudamalloc",
    "release_lock_on_hipmalloc",
)
OPTIONS = (
    *SIZES,
    *NEUTRAL_SWITCHES,
    "backend",
    "expandable_segments",
    "garbage_collection_threshold",
    "per_process_memory_fraction",
    "pinned_num_register_threads",
    "pinned_reserve_segment_size_mb",
    "roundup_power2_divisions",
    "throw_on_cudamalloc_oom",
)


@dataclass(frozen=True)
class AllocatorConfig:
    """The settings in force. Sizes are in bytes."""

    text: str = ""
    expandable: bool = False
    large_segment: int = 20 * MIB
    max_split: int = UNLIMITED
    max_non_split_rounding: int = 20 * MIB
    divisions: tuple[int, ...] = ()
    gc_threshold: float = 0.0
    memory_fraction: float = 1.0
    pinned_max_round: int = UNLIMITED
    pinned_max_cached: int = UNLIMITED
    not_modelled: tuple[str, ...] = ()

    @property
    def caveats(self) -> tuple[str, ...]:
        """What a reader of the result must know about these settings."""
        if self.gc_threshold and self.memory_fraction == 1:
            idle = "garbage_collection_threshold has no effect: PyTorch applies it only with a memory fraction below 1"
            return (*self.not_modelled, idle)
        return self.not_modelled

    def round_request(self, nbytes: int) -> int:
        """The size that the allocator looks for when asked for `nbytes`."""
        if self.divisions and nbytes > 512:
            power = nbytes.bit_length() - 1
            divisions = self.divisions[min(max(power - 20, 0), INTERVALS - 1)]
            if divisions > 1 and nbytes > 512 * divisions:
                step = (1 << power) // divisions
                return -(-nbytes // step) * step
        return (nbytes + 511) & -512


def parse_alloc_conf(text: str, before: AllocatorConfig | None = None) -> AllocatorConfig:
    """Parse `text`, or raise InputError. With `before`, keep what PyTorch keeps when settings change mid-run."""
    values: dict[str, Any] = {"text": text, "max_split": UNLIMITED, "divisions": (), "gc_threshold": 0.0}
    not_modelled = []
    for option, value in _pairs(text):
        if option in SIZES:
            values[SIZES[option]] = _whole(option, value) * MIB
        elif option == "expandable_segments":
            values["expandable"] = _switch(option, value)
        elif option == "roundup_power2_divisions":
            values["divisions"] = _divisions(value)
        elif option == "garbage_collection_threshold":
            values["gc_threshold"] = _share(option, value, ends_allowed=False)
        elif option == "per_process_memory_fraction":
            values["memory_fraction"] = _share(option, value, ends_allowed=True)
        elif _changes_memory(option, value):
            not_modelled.append(f"{option}:{value} is not modelled: the figures are those of the allocator without it")
    before = before or AllocatorConfig()
    values.setdefault("max_non_split_rounding", values.get("large_segment", before.large_segment))
    config = replace(before, **values, not_modelled=tuple(not_modelled))
    if config.large_segment <= 10 * MIB:
        raise _refusal("large_segment_size_mb", "must be above 10")
    for option in ("max_split_size_mb", "max_non_split_rounding_mb"):
        if getattr(config, SIZES[option]) < config.large_segment:
            raise _refusal(option, f"must be at least {config.large_segment // MIB}")
    return config


def _pairs(text: str) -> list[tuple[str, str]]:
    pairs = []
    for item in re.findall(r"(?:\[[^\]]*\]?|[^,\[])+", "".join(text.split())):
        option, colon, value = item.partition(":")
        name = option.partition("=")[0]
        if name not in OPTIONS:
            near = get_close_matches(name.lower(), OPTIONS, n=1)
            hint = f"Did you mean {near[0]}?" if near else f"The options are {', '.join(sorted(OPTIONS))}."
            raise InputError(f"alloc_conf: unknown allocator option {name!r}. {hint}")
        if name != option or not colon or not value:
            raise _refusal(name, f"needs a colon and a value, as in expandable_segments:True, not {item!r}")
        pairs.append((option, value))
    return pairs


def _changes_memory(option: str, value: str) -> bool:
    """Validate an option that the model ignores, and say whether ignoring it can change a figure."""
    if option == "backend":
        if value not in ("native", "cudaMallocAsync", "hipMallocAsync"):
            raise _refusal(option, f"must be native or cudaMallocAsync, not {value!r}")
        return value != "native"
    if option in ("pinned_num_register_threads", "pinned_reserve_segment_size_mb"):
        return _whole(option, value) > 0 and option == "pinned_reserve_segment_size_mb"
    return _switch(option, value) and option not in NEUTRAL_SWITCHES


def _divisions(value: str) -> tuple[int, ...]:
    option = "roundup_power2_divisions"
    if not value.startswith("["):
        return (_power_of_two(option, value),) * INTERVALS
    if not value.endswith("]"):
        raise _refusal(option, "lacks its closing bracket, as in [256:1,512:2,>:4]")
    table, last = [0] * INTERVALS, None
    for entry in filter(None, value[1:-1].split(",")):
        boundary, _, count = entry.partition(":")
        divisions = 0 if count == "0" else _power_of_two(option, count)
        if boundary == ">":
            covered = range((last or 0) + 1, INTERVALS)
        else:
            index = min(_power_of_two(option, boundary).bit_length() - 1, INTERVALS - 1)
            covered, last = range(0 if last is None else index, index + 1), index
        for index in covered:
            table[index] = divisions
    return tuple(table)


def _switch(option: str, value: str) -> bool:
    if value not in ("True", "False"):
        raise _refusal(option, f"must be True or False, spelt as PyTorch demands, not {value!r}")
    return value == "True"


def _whole(option: str, value: str) -> int:
    if not re.fullmatch(r"[0-9]{1,12}", value):
        raise _refusal(option, f"must be a whole number, not {value!r}")
    return int(value)


def _power_of_two(option: str, value: str) -> int:
    number = _whole(option, value)
    if number.bit_count() != 1:
        raise _refusal(option, f"takes powers of two, not {value}")
    return number


def _share(option: str, value: str, ends_allowed: bool) -> float:
    try:
        share = float(value)
    except ValueError:
        share = -1.0
    if not (0 <= share <= 1 if ends_allowed else 0 < share < 1):
        raise _refusal(option, f"must be a number between 0 and 1, not {value!r}")
    return share


def _refusal(option: str, problem: str) -> InputError:
    return InputError(f"alloc_conf: {option} {problem}.")

"""Finds the last of a row of values that fits, where memory grows along the row."""

import math
from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from dryfit.planner.results import Plan

_SKIPPED_FAILURES = 4
_DOUBT = 0.08  # how far fragmentation typically moves the boundary from the line
_LONGEST_STRIDE = 16  # times the last fitting size, since an extrapolation from small sizes is rough


@dataclass(frozen=True)
class Boundary:
    value: int | None
    plan: Plan | None
    beyond: int | None  # the next value, which does not fit or fails; None if the row ends


def find_boundary(
    values: Sequence[int],
    size: Callable[[int], float],
    start: int,
    simulate: Callable[[list[int]], list[Plan | None]],
) -> Boundary:
    """``size(value)`` grows along ``values``, and memory is about linear in it.

    That guides the guesses. The answer rests on simulations alone: it fits, and the next value does not.
    """
    results: dict[int, Plan | None] = {}
    low, high = -1, len(values)

    def index_at(target: float) -> int:
        return bisect_right(values, target, key=size) - 1

    # At first, two distant points give the line from which the next guess comes.
    aims, width = (index_at(size(start)), index_at(size(start) / 2)), 2 * len(values) + 2
    while untried := _untried_near(aims, low, high, results):
        results.update(zip(untried, simulate([values[index] for index in untried]), strict=True))
        failed = [index for index, plan in results.items() if plan is None]
        misses = [index for index, plan in results.items() if plan and not plan.fits]
        fits = [index for index, plan in results.items() if plan and plan.fits]
        high = min(misses, default=len(values))
        low = max((index for index in fits if index < high), default=-1)
        # A few failures are values that the job cannot take; more are a limit of its own.
        blocking = sorted(index for index in failed if low < index < high)
        high = blocking[0] if len(blocking) > _SKIPPED_FAILURES else high
        least = size(values[max(low, 0)])
        if high == len(values):
            target = min(_crossing(results, values, size, low, high) or math.inf, _LONGEST_STRIDE * least)
            # Each further fit doubles the least step, so that a flattening curve cannot make the search creep.
            aims = index_at(target * (1 - _DOUBT)), max(index_at(target) + 1, low + 2 ** max(len(fits) - 2, 0))
            continue
        stalled, width = 2 * (high - low) > width, high - low
        most = size(values[high])
        if not stalled and (target := _crossing(results, values, size, low, high) or 0):
            # One on each side, so that a good guess closes the bracket from both ends.
            doubt = min(_DOUBT * abs(target), (most - least) / 6)
            aims = index_at(target - doubt), index_at(target + doubt) + 1
        else:
            aims = index_at(least ** (2 / 3) * most ** (1 / 3)), index_at(least ** (1 / 3) * most ** (2 / 3)) + 1
    beyond = min((index for index in results if index > low), default=None)
    value, plan = (values[low], results[low]) if low >= 0 else (None, None)
    return Boundary(value, plan, None if beyond is None else values[beyond])


def _untried_near(aims: Sequence[int], low: int, high: int, tried: Collection[int]) -> list[int]:
    """For each aim, the nearest index inside the bracket that is still to be tried."""
    chosen: list[int] = []
    for aim in aims:
        centre, reach = min(max(aim, low + 1), high - 1), len(tried) + len(aims)
        near = range(max(centre - reach, low + 1), min(centre + reach + 1, high))
        free = [index for index in near if index not in tried and index not in chosen]
        chosen += sorted(free, key=lambda index: abs(index - centre))[:1]
    return chosen


def _crossing(
    results: dict[int, Plan | None], values: Sequence[int], size: Callable[[int], float], low: int, high: int
) -> float | None:
    """The size at which the line through two simulations fills the device, if such a line rises."""
    ran = {index: plan for index, plan in results.items() if plan}
    if len(ran) < 2 or (high not in ran and high < len(values)):
        return None
    ends = (low, high) if low in ran and high in ran else (min(ran), max(ran))
    (x0, y0), (x1, y1) = ((size(values[index]), _fullness(ran[index])) for index in ends)
    return x0 + (1 - y0) * (x1 - x0) / (y1 - y0) if y1 > y0 else None


def _fullness(plan: Plan) -> float:
    """While a run fits, its reserved memory includes cache that a fuller device would flush."""
    rank = plan.run.worst
    used = rank.peak_active_bytes if plan.fits else rank.peak_reserved_bytes
    return used / max(rank.peak_reserved_bytes + plan.headroom_bytes, 1)

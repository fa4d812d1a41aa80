"""Finds the last of a row of values that fits, where memory grows along the row."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dryfit.planner.results import Plan

_SKIPPED_FAILURES = 4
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
    guess, width = max(bisect_right(values, size(start), key=size) - 1, 0), 2 * len(values) + 2
    while untried := _untried_near(guess, low, high, results):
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
            guess = max(bisect_right(values, target, key=size) - 1, low + 2 ** max(len(fits) - 3, 0))
            continue
        stalled, width = 2 * (high - low) > width, high - low
        crossing = None if stalled else _crossing(results, values, size, low, high)
        guess = bisect_right(values, crossing or math.sqrt(least * size(values[high])), key=size) - 1
    beyond = min((index for index in results if index > low), default=None)
    value, plan = (values[low], results[low]) if low >= 0 else (None, None)
    return Boundary(value, plan, None if beyond is None else values[beyond])


def _untried_near(guess: int, low: int, high: int, results: dict[int, Plan | None]) -> list[int]:
    """The guess and its upper neighbour, which together settle the question if the guess is right."""
    guess, reach = min(max(guess, low + 1), high - 1), len(results) + 2
    near = [index for index in range(max(guess - reach, low + 1), min(guess + reach, high)) if index not in results]
    if not results and near:
        # Two distant points give the line from which the next guess comes.
        return sorted({guess, guess // 2 if guess else near[-1]})
    return sorted(near, key=lambda index: abs(index - guess - 0.25))[:2]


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
    """Reserved memory stops growing near capacity, where the allocator flushes; live memory does not."""
    rank = plan.run.worst
    return rank.peak_active_bytes / max(rank.peak_reserved_bytes + plan.headroom_bytes, 1)

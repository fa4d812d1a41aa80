"""What the planner returns."""

from dataclasses import asdict, dataclass
from typing import Any

from dryfit.planner.cost import StepCost
from dryfit.reports.results import JSON_FORMAT, Run


@dataclass(frozen=True)
class Plan:
    """A configuration that was simulated in full. ``overrides`` turn the job into it."""

    overrides: dict[str, Any]
    run: Run
    cost: StepCost
    fits: bool

    @property
    def peak_reserved_bytes(self) -> int:
        return max(rank.peak_reserved_bytes for rank in self.run.ranks)

    @property
    def headroom_bytes(self) -> int:
        return self.run.headroom_bytes or 0

    @property
    def tight(self) -> bool:
        """It fits only because the allocator flushes its cache, which is slow and leaves no margin."""
        return self.fits and any(rank.flushes for rank in self.run.ranks)

    @property
    def host_peak_bytes(self) -> int:
        return max(rank.host_peak_bytes for rank in self.run.ranks)

    @property
    def estimated_step_seconds(self) -> float:
        return self.cost.seconds

    def to_json(self) -> dict[str, Any]:
        worst = self.run.worst
        return {
            "overrides": self.overrides,
            "fits": self.fits,
            "tight": self.tight,
            "peak_reserved_bytes": self.peak_reserved_bytes,
            "headroom_bytes": self.headroom_bytes,
            "host_peak_bytes": self.host_peak_bytes,
            "estimated_step_seconds": self.estimated_step_seconds,
            "estimated_step_parts": asdict(self.cost),
            "worst_rank": worst.rank,
            "simulated_ranks": [rank.rank for rank in self.run.ranks],
            **worst.model_dump(mode="json", include={"overhead_bytes", "at_peak", "assumptions"}),
        }


@dataclass(frozen=True)
class Failure:
    """A candidate whose simulation raised an error."""

    overrides: dict[str, Any]
    error: str


@dataclass(frozen=True)
class Answer:
    """The largest or smallest value that fits, or None; ``beyond`` is the next value, which does not."""

    question: str
    value: int | None
    beyond: int | None


@dataclass(frozen=True)
class Plans:
    """The plans that fit, best first. If there are none, ``closest`` is the nearest miss."""

    plans: tuple[Plan, ...]
    closest: Plan | None
    simulated: int
    failures: tuple[Failure, ...] = ()
    answer: Answer | None = None
    notes: tuple[str, ...] = ()

    @property
    def fits(self) -> bool:
        return bool(self.plans)

    def to_json(self) -> dict[str, Any]:
        return {
            "format": JSON_FORMAT,
            "fits": self.fits,
            "plans": [plan.to_json() for plan in self.plans],
            "closest": self.closest.to_json() if self.closest else None,
            "answer": asdict(self.answer) if self.answer else None,
            "simulated": self.simulated,
            "failures": [asdict(failure) for failure in self.failures],
            "notes": list(self.notes),
        }

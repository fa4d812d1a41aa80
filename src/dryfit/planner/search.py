"""Finds the cheapest configurations that fit: simulate the most promising, correct the estimate, repeat."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from dryfit.job import Job
from dryfit.job.model_config import ModelShape, model_shape
from dryfit.planner.estimate import Estimator, typical_shape
from dryfit.planner.results import Plan, Plans
from dryfit.planner.space import EXPANDABLE, KEPT_AS_GIVEN, KEYS, Layout, Savings, Space, value_in
from dryfit.planner.trials import Overrides, Trials

_LAYOUTS = 150  # whose savings are worked out in full
_ROUNDS = 5
_ROUNDS_WITHOUT_A_PLAN = 8
_SAME_COST = 1.03  # closer costs than this are a tie, which fewer changes win
_FRAGMENTATION = 1.25  # with less room than this, a candidate is tried with expandable segments

Features = frozenset[str]


@dataclass(frozen=True, eq=False)
class Candidate:
    layout: Layout
    savings: Savings
    seconds: float
    peak_bytes: float
    need: float  # with room for fragmentation
    changes: int

    @property
    def features(self) -> Features:
        """The mechanisms in use. Candidates that share them are misjudged, or fail, alike."""
        layout, savings = self.layout, self.savings
        sizes = {"tp": layout.tp, "cp": layout.cp, "pp": layout.pp, "ep": layout.ep, "chunks": savings.loss_chunks}
        used = {name: size > 1 for name, size in sizes.items()} | {
            "ddp": layout.dp_shard == 1,
            "offload": savings.offload,
            "optimizer swap": savings.optimizer_swap,
            "activation swap": savings.activation_swap != "none",
            savings.checkpointing: savings.checkpointing != "none",
        }
        return frozenset(name for name, is_used in used.items() if is_used)

    @property
    def family(self) -> tuple[Any, ...]:
        """Only a family's best is shown, so that the plans are real alternatives."""
        return *self.layout[:4], self.features - {"chunks"}

    def is_leaner_than(self, other: "Candidate") -> bool:
        expands = EXPANDABLE in self.savings.alloc_conf and EXPANDABLE not in other.savings.alloc_conf
        return self.peak_bytes <= other.peak_bytes * (1 if expands else 0.98)

    def outdoes(self, other: "Candidate") -> bool:
        """Whether ``other`` only adds to this one, without being cheaper or clearly smaller."""
        adds = self.features - {"chunks"} <= other.features
        return adds and other.seconds * _SAME_COST >= self.seconds and other.peak_bytes > 0.9 * self.peak_bytes


class Search:
    def __init__(self, job: Job, trials: Trials, pinned: Collection[str], always: Overrides) -> None:
        self.job, self.trials, self.always = job, trials, always
        shape = model_shape(job.model)
        self.space = Space(job, shape, pinned)
        self.tried: dict[Candidate, Plan | None] = {}
        self.refused: set[Layout] = set()
        self.usable = job.device.memory_bytes - job.overhead(min(job.topology.world_size - 1, 2))[0]
        self.usable -= trials.headroom_bytes
        given = self.space.given_layout, self.space.given_savings
        first = [] if shape.layers and shape.hidden else trials.run([dict(always)])
        self.estimator = Estimator(job, self._shape_from(first[0]) if first else shape)
        self.candidates = self._enumerate()
        if first:
            as_given = next((one for one in self.candidates if (one.layout, one.savings) == given), None)
            self.tried[as_given or self._candidate(*given)] = first[0]

    def _shape_from(self, plan: Plan | None) -> ModelShape:
        """A factory has no config to read, so the job as given is simulated to learn the model's size."""
        if plan is None:
            raise self.trials.first_error
        assert self.job.model is not None
        layout, rank = self.job.topology, plan.run.worst
        stored = rank.parameter_bytes or rank.host_at_peak.get("parameter", 0)
        width = 4 if self.job.model.dtype == "float32" else 2
        return typical_shape(stored / width * layout.dp_shard * layout.tp * layout.pp)

    def _candidate(self, layout: Layout, savings: Savings) -> Candidate:
        differing = zip((*layout, *savings), (*self.space.given_layout, *self.space.given_savings), strict=True)
        seconds, peak = self.estimator.step_seconds(layout, savings), self.estimator.peak_bytes(layout, savings)
        avoidable = EXPANDABLE not in savings.alloc_conf and "alloc_conf" not in self.space.pinned
        changes = sum(ours != given for ours, given in differing)
        # The job as it is gets every chance.
        need = peak * (_FRAGMENTATION if avoidable and changes else 1)
        return Candidate(layout, savings, seconds, peak, need, changes)

    def _enumerate(self) -> list[Candidate]:
        """Cheapest first, without what is hopeless even if the estimate is far too high."""
        space, estimator = self.space, self.estimator
        leanest = {layout: estimator.peak_bytes(layout, space.leanest(layout)) for layout in space.layouts()}
        hopeless = max(1.5 * self.usable, 1.1 * min(leanest.values()))
        layouts = [layout for layout, least in leanest.items() if least <= hopeless]
        if len(layouts) > _LAYOUTS:
            cheapest = sorted(layouts, key=self._likely_seconds)[:_LAYOUTS]
            smallest = sorted(layouts, key=leanest.__getitem__)[: _LAYOUTS // 10]
            layouts = list(dict.fromkeys([space.given_layout, *cheapest, *smallest]))
        found = [
            self._candidate(layout, savings)
            for layout in layouts
            for savings in space.savings(layout)
            if estimator.peak_bytes(layout, savings) <= hopeless
        ]
        least = min(one.seconds for one in found)
        return sorted(found, key=lambda one: (_cost_class(one.seconds, least), one.changes, one.seconds))

    def _likely_seconds(self, layout: Layout) -> float:
        """The layout's cost with the mildest of a few typical savings that is expected to fit."""
        for savings in self.space.typical_savings(layout):
            if self.estimator.peak_bytes(layout, savings) <= self.usable:
                return self.estimator.step_seconds(layout, savings)
        return math.inf

    def run(self, top: int) -> Plans:
        for number in range(_ROUNDS_WITHOUT_A_PLAN):
            any_fits = any(plan.fits for plan in self.trials.finished)
            if number >= _ROUNDS and any_fits:
                break
            # A round's size does not depend on the machine, so neither do the plans.
            chosen = self._take(self._promising(top), max(top - len(self._settled()), 2))
            if not chosen and not any_fits:
                chosen = self._take(self._leanest(), 2)
            if not chosen:
                break
            self.tried.update(zip(chosen, self.trials.run(list(chosen.values())), strict=True))
        best = sorted(self._best_of_each_family().values(), key=_preference)[:top]
        return self.trials.result(sorted(best, key=lambda plan: plan.estimated_step_seconds))

    def _best_of_each_family(self) -> dict[Candidate, Plan]:
        fitting = [(candidate, plan) for candidate, plan in self.tried.items() if plan and plan.fits]
        fitting.sort(key=lambda pair: _preference(pair[1]), reverse=True)
        return dict({candidate.family: (candidate, plan) for candidate, plan in fitting}.values())

    def _settled(self) -> list[Candidate]:
        """The best of each family that has a plan with room to spare."""
        return [candidate for candidate, plan in self._best_of_each_family().items() if not plan.tight]

    def _take(self, ordered: Iterable[Candidate], count: int) -> dict[Candidate, Overrides]:
        """The first valid candidates, one per family, those that share nothing with a failure first."""
        proven = frozenset().union(*(one.features for one, plan in self.tried.items() if plan))
        blamed = [one.features - proven for one, plan in self.tried.items() if plan is None]
        suspects = frozenset().union(*blamed)
        settled = self._settled()
        chosen: dict[Candidate, Overrides] = {}
        if suspects:
            ordered = (one for one in ordered if not any(fault and fault <= one.features for fault in blamed))
            ordered = sorted(ordered, key=lambda one: len(one.features & suspects))
        for candidate in ordered:
            if candidate in self.tried or any(candidate.family == other.family for other in chosen):
                continue
            if any(other.outdoes(candidate) for other in (*settled, *chosen)):
                continue
            if (overrides := self._overrides(candidate)) is not None:
                chosen[candidate] = overrides
            if len(chosen) == count:
                break
        return chosen

    def _promising(self, top: int) -> Iterator[Candidate]:
        """Those expected to fit and to be among the best, cheapest first."""
        best = {candidate.family: candidate.seconds for candidate in self._settled()}
        to_beat = sorted(best.values())[top - 1] if len(best) >= top else math.inf
        misses = [one for one, plan in self.tried.items() if plan and (plan.tight or not plan.fits)]
        corrections: dict[Features, float] = {}
        for one in self.candidates:
            if one.seconds * _SAME_COST**2 >= to_beat:
                continue
            if (features := one.features) not in corrections:
                corrections[features] = self._correction(features)
            if one.need * corrections[features] > self.usable:
                continue
            if one.seconds * _SAME_COST**2 >= best.get(one.family, math.inf):
                continue
            if not any(miss.family == one.family and not one.is_leaner_than(miss) for miss in misses):
                yield one

    def _leanest(self) -> list[Candidate]:
        """When none is expected to fit: those that may still come closer than any so far."""
        corrections = {features: self._correction(features) for features in {one.features for one in self.candidates}}
        needs = {one: one.need * corrections[one.features] for one in self.candidates}
        reached = [plan.run.worst.peak_allocated_bytes for plan in self.tried.values() if plan]
        closer = [one for one in self.candidates if needs[one] < 0.9 * min(reached, default=math.inf)]
        least = min((needs[one] for one in closer), default=1)
        return sorted(
            closer, key=lambda one: (int(10 * math.log(needs[one] / least)), self.estimator.layer_passes(one.layout))
        )

    def _correction(self, features: Features) -> float:
        """Simulated over estimated memory, weighted towards the candidates most like this one."""
        weights, ratios = [3.0**-4], [1.0]
        for one, plan in self.tried.items():
            if plan is not None:
                weights.append(3.0 ** -len(features ^ one.features))
                ratios.append(max(rank.peak_active_bytes for rank in plan.run.ranks) / one.peak_bytes)
        return math.exp(math.fsum(w * math.log(r) for w, r in zip(weights, ratios, strict=True)) / sum(weights))

    def _overrides(self, candidate: Candidate) -> Overrides | None:
        """The fewest overrides that give exactly this candidate, or None if the job would be refused."""
        if candidate.layout in self.refused:
            return None
        values = candidate.layout._asdict() | candidate.savings._asdict()
        wanted = {KEYS[name]: value for name, value in values.items()}
        wanted |= {key: value_in(self.job, key) for key in KEPT_AS_GIVEN}
        overrides = self.always | self.space.changes(candidate.layout, candidate.savings)
        # These default to values that follow from the other sizes, so they are stated only where that is wrong.
        derived = [*KEPT_AS_GIVEN, KEYS["dp_shard"]]
        overrides |= {key: wanted[key] for key in derived}
        if self.trials.job_for(overrides) is None:
            layout_only = {key: wanted[key] for key in (*derived, *(KEYS[name] for name in Layout._fields))}
            if self.trials.job_for(layout_only | {KEYS["loss_chunks"]: 1, KEYS["checkpointing"]: "none"}) is None:
                self.refused.add(candidate.layout)
            return None
        return self.trials.source.needed(overrides, [key for key in reversed(derived) if key not in self.always])


def _preference(plan: Plan) -> tuple[bool, float, int]:
    return plan.tight, plan.estimated_step_seconds, len(plan.overrides)


def _cost_class(seconds: float, least: float) -> int:
    return int(math.log(seconds / least, _SAME_COST))

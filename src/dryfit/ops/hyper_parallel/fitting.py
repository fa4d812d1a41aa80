"""Finds the existing class that suits an operator, by registering each one for it and auditing the result."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dryfit.ops.audit.cases import placements_to_try
from dryfit.ops.hyper_parallel.checkout import Checkout, Entry
from dryfit.ops.hyper_parallel.runner import Trial, observe
from dryfit.ops.hyper_parallel.target import Target
from dryfit.ops.placements import any_partial, any_sharded
from dryfit.ops.results import Behaviour, Placements
from dryfit.ops.truth.search import Truth

_MOST_FINALISTS = 8
_MOST_CHOICES = 50


@dataclass(frozen=True)
class Fit:
    """How a class does over a call and its variants. ``wanted`` counts the rules that it ought to have."""

    entry: Entry
    right: int
    wanted: int
    wrong_shards: int
    wrong_partials: int

    @property
    def is_complete(self) -> bool:
        return self.right == self.wanted and not self.wrong_shards and not self.wrong_partials

    @property
    def is_a_start(self) -> bool:
        return not self.wrong_shards and self.right * 2 >= self.wanted


def wanted_inputs(truth: Truth, partial_rewrites: bool) -> list[Placements]:
    """The sharded rules; a class may leave Partial inputs to be reduced first."""
    rules = [each.rule for each in truth.useful]
    wanted = [
        r for r in rules if (any_sharded(r.inputs) and not any_partial(r.inputs)) or (partial_rewrites and r.rewrite)
    ]
    even = placements_to_try(truth, 0, even_only=True)[0]
    return [rule.inputs for rule in wanted if rule.inputs in even]


def best_fits(
    checkout: Checkout, target: Target, truths: Sequence[Truth], suffix: str, partial_rewrites: bool
) -> list[Fit]:
    """The best first, and the operator's own entry among them. ``truths`` are the call and its variants."""
    uses = Counter((entry.module, entry.class_name) for entry in checkout.entries.values())
    own = checkout.entries.get(target.key)
    classes = {(e.module, e.class_name, e.suffix): e for e in (*checkout.entries.values(), *filter(None, [own]))}
    if checkout.generation == 1:
        for entry in list(classes.values()):
            classes.setdefault((entry.module, entry.class_name, suffix), replace(entry, suffix=suffix))

    def rank(fit: Fit) -> tuple[int, ...]:
        entry = fit.entry
        related = entry.class_name.lower().startswith(target.key.lower()[:3])  # cumprod to Cumsum
        preferences = (entry != own, entry.suffix != suffix, not related, -uses[entry.module, entry.class_name])
        return (not fit.is_complete, fit.wrong_shards, -fit.right, bool(fit.wrong_partials), *preferences)

    def fits(entries: list[Entry], cases: list[tuple[Truth, list[Placements]]]) -> list[Fit]:
        results = iter(observe(checkout, [Trial(target, *case, entry) for entry in entries for case in cases]))
        wanted = [wanted_inputs(truth, partial_rewrites) for truth, _ in cases]
        return sorted((_fit(entry, wanted, [next(results)[0] for _ in cases]) for entry in entries), key=rank)

    sharded = [c for c in placements_to_try(truths[0], 0, even_only=True)[0] if c in wanted_inputs(truths[0], True)]
    singles = [
        c for c in placements_to_try(truths[0], _MOST_CHOICES, even_only=True)[0] if len(c) == 1 and any_sharded(c)
    ]
    screened = fits(list(classes.values()), [(truths[0], list(dict.fromkeys(sharded + singles)))])
    finalists = [fit.entry for fit in screened if fit.right and not fit.wrong_shards][:_MOST_FINALISTS]
    finalists = list(dict.fromkeys([*finalists, *filter(None, [own])]))
    cases = [(truth, placements_to_try(truth, _MOST_CHOICES, even_only=True)[0]) for truth in truths]
    return fits(finalists, cases) if finalists else []


def _fit(entry: Entry, wanted: list[list[Placements]], behaviours: list[list[Behaviour]]) -> Fit:
    pairs = zip(wanted, behaviours, strict=True)
    right = sum(each.inputs in own and not (each.error or each.wrong) for own, case in pairs for each in case)
    wrong = [any_partial(each.inputs) for case in behaviours for each in case if each.wrong]
    return Fit(entry, right, sum(map(len, wanted)), wrong.count(False), wrong.count(True))

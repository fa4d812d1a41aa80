"""Audits one call. Everything here takes over its process, so it runs isolated."""

from collections.abc import Callable
from pathlib import Path

from dryfit.ops import scripts
from dryfit.ops.audit.cases import Fault, placements_to_try
from dryfit.ops.audit.results import Audit, Missing, Skipped, Wrong
from dryfit.ops.dtensor import runner as dtensor
from dryfit.ops.dtensor.tables import registrations
from dryfit.ops.hyper_parallel import runner as hyper_parallel
from dryfit.ops.hyper_parallel.checkout import Checkout
from dryfit.ops.hyper_parallel.target import Target
from dryfit.ops.pytorch.tracing import aten_operators
from dryfit.ops.pytorch.tree import TorchTree
from dryfit.ops.results import Behaviour, Source
from dryfit.ops.truth.search import Truth

DTENSOR, HYPER_PARALLEL = "dtensor", "hyper-parallel"
MOST_CHOICES = 800
_RANDOM = "it is random, so its values cannot be compared"


def audit_dtensor(label: str, truth: Truth, tree: TorchTree, limit: int = MOST_CHOICES) -> Audit:
    if not truth.comparable:
        return Audit(DTENSOR, skipped=[Skipped(label, truth.obstacle or _RANDOM)])
    choices, complete = placements_to_try(truth, limit)
    behaviours, faults = dtensor.observe(truth, choices)
    source = None
    if faults:
        operators = aten_operators(truth.operation, truth.checker.draws.first.tensors)
        # With several operators, any of their rules could be the one at fault.
        source = registrations(operators[0], tree)[0].source if len(operators) == 1 else None

    def script(title: str, fault: Fault) -> str:
        return scripts.dtensor_script(title, truth, fault.inputs, fault.data)

    return _audit(DTENSOR, label, truth, behaviours, faults, source, script, complete)


def audit_hyper_parallel(
    checkout: Checkout, target: Target, calls: dict[str, Truth], limit: int = MOST_CHOICES
) -> Audit:
    """``calls`` all dispatch on one key. HyperParallel has only even shards, so no others are tried."""
    total, support = Audit(HYPER_PARALLEL), checkout.support(target.key)
    runnable = {}
    for label, truth in calls.items():
        if support and support.path != "yaml":
            total.skipped.append(Skipped(label, f"it is on the {support.path} list, so no rule is asked"))
        elif not truth.comparable:
            total.skipped.append(Skipped(label, truth.obstacle or _RANDOM))
        elif support is None:
            absent = [Behaviour(rule.inputs, error=f"there is no entry for {target.key}") for rule in truth.rules]
            total.add(Audit(HYPER_PARALLEL, calls=1, missing=_missing(label, truth, absent)))
        else:
            runnable[label] = (truth, *placements_to_try(truth, limit, even_only=True))
    if not runnable:
        return total
    trials = [hyper_parallel.Trial(target, truth, choices) for truth, choices, _ in runnable.values()]
    entry = checkout.added_entries.get(target.key)
    added = (entry, repr(str(Path(entry.source.file).parent.parent))) if entry else None
    for (label, (truth, _, complete)), observed in zip(
        runnable.items(), hyper_parallel.observe(checkout, trials), strict=True
    ):

        def script(title: str, fault: Fault, truth: Truth = truth) -> str:
            return scripts.hyper_parallel_script(title, checkout, target, truth, [fault.inputs], fault.data, added)

        total.add(
            _audit(HYPER_PARALLEL, label, truth, *observed, support.class_source if support else None, script, complete)
        )
    return total


def _audit(
    against: str,
    label: str,
    truth: Truth,
    behaviours: list[Behaviour],
    faults: list[Fault],
    source: Source | None,
    script: Callable[[str, Fault], str],
    complete: bool,
) -> Audit:
    true_outputs = {each.rule.inputs: each.rule.outputs for each in truth.verified if not each.rule.rewrite}
    wrong = []
    for fault in faults:
        title = f"{label} with inputs {', '.join(fault.inputs)}: {fault.problem}. This script fails while that is so."
        true = true_outputs.get(fault.inputs)
        wrong.append(Wrong(label, fault.inputs, fault.outputs, fault.problem, true, source, script(title, fault)))
    notes = [] if complete else [f"{label}: only the {len(behaviours)} likeliest input placements were tried."]
    return Audit(against, 1, len(behaviours), wrong, _missing(label, truth, behaviours), notes=notes)


def _missing(label: str, truth: Truth, behaviours: list[Behaviour]) -> list[Missing]:
    """The rules for which the framework raises or communicates."""
    by_inputs = {each.inputs: each for each in behaviours}
    missing = []
    for rule in (truth.rules[0], *(each.rule for each in truth.useful)):
        done = by_inputs.get(rule.inputs)
        if done and not done.wrong and (done.error or done.communicates):
            instead = (
                f"raises: {done.error}" if done.error else f"communicates {'; '.join(done.redistributions)}".strip()
            )
            missing.append(Missing(label, rule.inputs, rule.outputs, rule.rewrite, instead))
    return missing

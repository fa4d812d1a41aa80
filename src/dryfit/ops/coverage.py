"""The operators of a saved run that DTensor or HyperParallel has no rule for."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from dryfit.cores import usable_cores
from dryfit.errors import DryfitError, InputError
from dryfit.ops.dtensor import internals
from dryfit.ops.dtensor.tables import registrations
from dryfit.ops.hyper_parallel import checkout as checkouts
from dryfit.ops.hyper_parallel.checkout import Checkout
from dryfit.ops.isolation import each_isolated
from dryfit.ops.pytorch import names, samples
from dryfit.ops.pytorch.tracing import aten_operators
from dryfit.ops.pytorch.tree import open_tree
from dryfit.ops.subject import Sources
from dryfit.ops.truth.data import NotRunnable, first_draw
from dryfit.trace import read_snapshot

# Collectives, profiler marks and metadata queries never meet a sharding rule.
_NOT_COMPUTATION = re.compile(
    r"(_?c10d\w*|profiler|prims?|fsdp|_dtensor)\.|aten\.(record_stream|set_|resize_|lift_fresh)\."
)


@dataclass(frozen=True)
class Use:
    module: str
    where: str
    count: int


@dataclass(frozen=True)
class Gap:
    """``through`` lists the HyperParallel entries whose functions can dispatch this operator."""

    op: str
    uses: tuple[Use, ...]
    through: tuple[str, ...] = ()


@dataclass
class Gaps:
    """An operator in ``indirect`` has no rule of its own, but may be served by a decomposition or by its caller's."""

    missing: list[Gap] = field(default_factory=list)
    indirect: list[Gap] = field(default_factory=list)


@dataclass
class Coverage:
    operators: int
    dtensor: Gaps
    hyper_parallel: Gaps | None
    notes: list[str]


def coverage(run: Path, sources: Sources) -> Coverage:
    rows = [row for row in _operator_rows(run) if _needs_rule(row["op"])]
    by_operator = _uses(rows)
    dtensor = Gaps()
    for operator, uses in by_operator.items():
        how = registrations(operator, sources.torch)[0].how
        if how in (None, internals.DECOMPOSITION):
            (dtensor.indirect if how else dtensor.missing).append(Gap(operator, uses))
    notes = ["Collectives, and factories that take no tensor, need no rule and are left out."]
    if any(not operator.startswith("aten.") for operator in by_operator):
        notes.append("A rule that the run's own code registers for a custom operator is not seen here.")
    if sources.checkout is None:
        return Coverage(len(by_operator), dtensor, None, [*notes, checkouts.HOW_TO_SUPPLY])
    notes.append(
        "HyperParallel dispatches on torch functions, and a run records ATen operators, so they are matched by name "
        "and by tracing a sample of each entry. Its backward pass runs on local tensors and is left out."
    )
    forward = [row for row in rows if row.get("phase") != "backward" and "_backward" not in row["op"]]
    return Coverage(len(by_operator), dtensor, _hyper_parallel_gaps(_uses(forward), sources.checkout), notes)


def _operator_rows(run: Path) -> list[dict[str, Any]]:
    files = [run] if run.is_file() else sorted([*run.glob("rank_*/memory.pickle"), *run.glob("memory.pickle")])
    if not files:
        raise InputError(
            f"{run} is not a saved run: it has no rank_*/memory.pickle. Make one with dryfit run --out {run}."
        )
    rows = []
    for file in files:
        summary = read_snapshot(file).get("summary")
        own = summary.get("operators") if isinstance(summary, dict) else None
        if not isinstance(own, list) or not own:
            raise InputError(f"{file} lists no operators. Only a dry run records them: make one with dryfit run.")
        if not all(isinstance(row, dict) and isinstance(row.get("op"), str) for row in own):
            raise InputError(f"The list of operators in {file} is damaged. Make the run again with dryfit run.")
        rows += own
    return rows


def _needs_rule(operator: str) -> bool:
    schema = getattr(names.find_function(operator), "_schema", None)
    takes_tensor = schema is None or any("Tensor" in str(each.type) and not each.is_out for each in schema.arguments)
    return takes_tensor and not _NOT_COMPUTATION.match(operator)


def _uses(rows: list[dict[str, Any]]) -> dict[str, tuple[Use, ...]]:
    """The busiest first. Numbered layers count as one module."""
    counts: dict[str, Counter[tuple[str, str]]] = {}
    for row in rows:
        module = re.sub(r"(?<=\.)\d+(?=\.|$)", "*", str(row.get("module") or ""))
        counts.setdefault(row["op"], Counter())[module, str(row.get("where") or "")] += row.get("count", 1)
    ordered = sorted(counts, key=lambda operator: -counts[operator].total())
    return {op: tuple(Use(*place, count) for place, count in counts[op].most_common()) for op in ordered}


def _hyper_parallel_gaps(by_operator: dict[str, tuple[Use, ...]], checkout: Checkout) -> Gaps:
    through = _entries_by_operator(checkout)
    gaps = Gaps()
    for operator, uses in by_operator.items():
        word = operator.split(".")[1] if "." in operator else operator
        if not (checkout.support(word) or checkout.support(word.removeprefix("_").removeprefix("native_"))):
            keys = through.get(word) or [key for key in checkout.entries if _is_kernel_of(word, key)]
            (gaps.indirect if keys else gaps.missing).append(Gap(operator, uses, tuple(keys)))
    return gaps


def _is_kernel_of(word: str, key: str) -> bool:
    """Each device has its own fused kernels, such as _scaled_dot_product_flash_attention."""
    parts = key.split("_")
    return len(parts) > 2 and all(parts) and set(parts) <= set(word.split("_"))


def _entries_by_operator(checkout: Checkout) -> dict[str, list[str]]:
    """By the operator's name without its overload."""
    functions = {
        key: f"{p}.{key}"
        for p in ("Tensor", "F", "torch")
        for key in checkout.entries
        if names.find_function(f"{p}.{key}")
    }
    keys = list(functions)
    overloads = {key: open_tree().overloads(name) for key, name in functions.items()}

    def traced(key: str) -> set[str]:
        operation = samples.sample(functions[key], overloads[key])
        if operation is None:
            return set()
        # A batch dim turns mm into bmm, with views around it.
        batched = [operation.with_batch_dim(range(count)) for count in (1, len(operation.tensors))]
        seen: set[str] = set()
        for each in (operation, *batched):
            with suppress(NotRunnable):
                seen.update(aten_operators(each, first_draw(each, precisions=(False,)).tensors))
        return {operator.split(".")[1] for operator in seen}

    found: dict[str, list[str]] = {}
    for index, words in sorted(
        each_isolated([partial(traced, key) for key in keys], usable_cores(), 60), key=lambda r: r[0]
    ):
        for word in () if isinstance(words, DryfitError) else words:
            found.setdefault(word, []).append(keys[index])
    return found

"""The pages of ``op audit``, ``op scaffold`` and ``op coverage``."""

import shlex
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from dryfit.ops.audit.results import Audit, Missing, Wrong
from dryfit.ops.coverage import Coverage, Gap, Gaps
from dryfit.ops.hyper_parallel.scaffold import Scaffold
from dryfit.ops.output.explanation import advice_section, arrow, short
from dryfit.ops.output.page import Page
from dryfit.ops.placements import any_partial

Item = TypeVar("Item")
Finding = TypeVar("Finding", Wrong, Missing)
_MOST_USES = 3
_MOST_CALLS_IN_FULL = 5


def _grouped(items: Iterable[Item], key: Callable[[Item], str]) -> dict[str, list[Item]]:
    groups: dict[str, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def audit_page(audit: Audit) -> Page:
    page = Page()
    page.title(
        f"{audit.against}: {len(audit.wrong)} wrong and {len(audit.missing)} missing, "
        f"in {audit.placements:,} placements of {audit.calls:,} call{'s' * (audit.calls != 1)}"
    )
    page.notes(dict.fromkeys(audit.notes))
    if len({each.call for each in audit.wrong} | {each.call for each in audit.missing}) > _MOST_CALLS_IN_FULL:
        _by_operator(page, audit)
    else:
        _by_call(page, audit)
    if audit.skipped:
        page.heading(f"Skipped: {len(audit.skipped)}")
        causes = _grouped(audit.skipped, lambda each: each.cause)
        page.items(f"{cause}: {', '.join(each.name for each in own)}" for cause, own in causes.items())
    return page


def _answer(wrong: Wrong) -> str:
    return arrow(wrong.inputs, wrong.outputs) if wrong.inputs else ""


def _by_call(page: Page, audit: Audit) -> None:
    for call, own in _grouped(audit.wrong, lambda each: each.call).items():
        page.heading(f"Wrong: {call}")
        page.notes([f"The rule is at {short(own[0].source)}"] if own[0].source else [])
        rows = [(_answer(w), ",".join(w.true_outputs or ()), w.problem, w.script_file) for w in own]
        page.table(("answer", "should be", "problem", "script"), rows)
    if audit.missing:
        page.heading("Missing")
    for call, missing in _grouped(audit.missing, lambda each: each.call).items():
        page.line(call)
        rules = [(arrow(m.inputs, m.outputs), m.rewrite, m.instead) for m in missing]
        page.table(("rule", "rewrite", "instead it"), rules)


def _by_operator(page: Page, audit: Audit) -> None:
    """One row for each operator, with the case that users are likeliest to meet: one without Partial inputs."""

    def plain_first(items: list[Finding]) -> list[tuple[Finding, int]]:
        groups = _grouped(items, lambda each: each.call.partition("(")[0]).values()
        examples = [(min(own, key=lambda each: any_partial(each.inputs)), len(own)) for own in groups]
        return sorted(examples, key=lambda pair: (any_partial(pair[0].inputs), pair[0].call))

    if wrong := plain_first(audit.wrong):
        page.heading(f"Wrong: {len(wrong)} operators")
        rows = [(count, each.call, _answer(each) or each.problem, each.script_file) for each, count in wrong]
        page.table(("wrong", "such as", "answer", "script"), rows)
    if missing := plain_first(audit.missing):
        page.heading(f"Missing: {len(missing)} operators raise or communicate where a rule holds")
        rules = [(count, each.call, arrow(each.inputs, each.outputs)) for each, count in missing]
        page.table(("missing", "such as", "rule"), rules)
    page.notes(["For every case, audit a call by itself or add --json."])


def scaffold_page(result: Scaffold, out: Path, checkout: Path) -> Page:
    page = Page()
    page.title(f"{result.class_name} for {result.key}, generation {result.generation}")
    page.items(result.files)
    page.notes(result.notes)
    advice_section(page, result.advice)
    page.heading(f"Loaded in the checkout and checked on {result.call}")
    page.line("Gives: " + "; ".join(result.rules))
    if result.missing:
        page.line("Leaves out: " + "; ".join(arrow(each.inputs, each.outputs) for each in result.missing))
    page.heading("Next")
    words = ["--against", "hyper-parallel", "--hyper-parallel", str(checkout), "--scaffold", str(out), result.call]
    page.code(f"dryfit op audit {shlex.join(words)}\npytest {shlex.quote(result.files[2])}")
    page.line(f"Then copy the class into {checkout}/core/shard/ops, and the entry into its yaml folder.")
    return page


def coverage_page(result: Coverage) -> Page:
    page = Page()
    page.title(f"{result.operators} operators of the run need a sharding rule")
    _gaps(page, "DTensor", result.dtensor, "These have no rule of their own, and DTensor tries their decomposition:")
    if result.hyper_parallel:
        _gaps(page, "HyperParallel", result.hyper_parallel, "These are covered only when reached through an entry:")
    page.heading("Notes")
    page.items(result.notes)
    return page


def _gaps(page: Page, framework: str, gaps: Gaps, indirect: str) -> None:
    def rows(own: list[Gap]) -> list[tuple[object, ...]]:
        found: list[tuple[object, ...]] = []
        for gap in own:
            for index, use in enumerate(gap.uses[:_MOST_USES]):
                name, through = ("", "") if index else (gap.op, ", ".join(gap.through))
                found.append((name, through, use.count, use.module, use.where.rpartition("-packages/")[2]))
            found += [("", "", "", f"and {len(gap.uses) - _MOST_USES} more", "")] * (len(gap.uses) > _MOST_USES)
        return found

    header = ("operator", "through", "calls", "module", "source line")
    page.heading(f"{framework} has no rule for {len(gaps.missing)}")
    page.table(header, rows(gaps.missing))
    if gaps.indirect:
        page.line(indirect)
        page.table(header, rows(gaps.indirect))

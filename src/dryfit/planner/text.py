"""The planner's result on a terminal."""

from collections.abc import Callable
from typing import Any

import click

from dryfit.planner.results import Plan, Plans
from dryfit.planner.scripts import rejection
from dryfit.reports import time_left_out
from dryfit.reports.step_time import format_rate, measured_error
from dryfit.trace.units import format_bytes

_FAILURES_SHOWN = 3
Words = Callable[[dict[str, Any]], str]


def print_plans(result: Plans, pasted: Words, by_price: bool) -> None:
    """``pasted`` gives a plan's overrides as options. Lines are never wrapped, so that they can be copied."""
    best = result.plans[0] if result.plans else result.closest
    assert best is not None
    click.secho(_headline(result, best, by_price), bold=True, fg="green" if result.fits else "red")
    for number, plan in enumerate(result.plans, 1):
        click.echo(f"\n{number}. " + "\n   ".join(_lines(plan, pasted)))
    if result.closest is not None:
        click.echo("\nClosest: " + "\n   ".join(_lines(result.closest, pasted)))
        click.echo("\n".join(_what_fills(result.closest)))
    click.echo()
    if len(result.plans) > 1 and best.cost is not None:
        click.echo(_front(result, by_price))
    for note in result.notes:
        click.echo(note)
    reasons = {rejection(failure) or failure.error.strip().splitlines()[-1]: failure for failure in result.failures}
    for reason, failure in list(reasons.items())[:_FAILURES_SHOWN]:
        verb = "The script rejects" if rejection(failure) else "Failed to simulate"
        click.echo(f"{verb} {pasted(failure.overrides)}\n   {reason[:300]}")
    probes = f", after {result.probes} short probes" if result.probes else ""
    failed = f"; {len(result.failures)} failed" if result.failures else ""
    click.echo(f"Simulated {result.simulated} configuration{'s' * (result.simulated != 1)} in full{probes}{failed}.")
    if not result.plans:
        click.echo(_advice(result))
        return
    if best.cost is None or best.run.time is None:
        click.echo(best.run.time_note or "There are no step times, since no optimizer stepped.")
    else:
        click.echo("Times are predictions, without data loading, stragglers, evaluation, checkpoints and restarts.")
        if others := [each for each in best.run.time.left_out if each not in time_left_out.ALWAYS]:
            click.echo(f"Plan 1's time also leaves out {', '.join(others)}.")
        click.echo(measured_error(best.run.time.error_range))
    click.echo(f"Next, for the full report and its assumptions:\n   {best.command}")


def _advice(result: Plans) -> str:
    if result.closest is not None and result.closest.run.worst.fits:
        return "The closest fits the device, but not within --host-memory or --headroom."
    if result.answer is None:
        return "Next: plan again with a larger --world-size or --gpu, or with fewer pins."
    if result.probes:
        return "More devices do not help. Next: plan again with a larger --gpu, a shorter sequence or fewer pins."
    return "Only this was varied. Save memory elsewhere first; for a job file, `dryfit plan` does."


def _hardware(plan: Plan) -> str:
    return f"{plan.world_size} x {plan.device}"


def _headline(result: Plans, best: Plan, by_price: bool) -> str:
    answer, count = result.answer, len(result.plans)
    if not result.fits:
        return "Nothing that was tried fits." if by_price else f"Nothing that was tried fits {_hardware(best)}."
    if by_price:
        return f"The cheapest for {result.tokens:,.0f} tokens: {_hardware(best)}, {_bill(best)}."
    if answer is None:
        return f"{count} plans fit {_hardware(best)}, best first." if count > 1 else f"1 plan fits {_hardware(best)}."
    beyond = "" if answer.beyond is None else f" ({answer.beyond} does not)"
    return f"The {answer.question} that {'fit' if 'devices' in answer.question else 'fits'}: {answer.value}{beyond}."


def _amount(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def _bill(plan: Plan) -> str:
    hours = f"{_amount(plan.hours)} hours" if plan.hours else ""
    return f"{hours}, cost {_amount(plan.total_cost)}" if plan.total_cost else hours


def _lines(plan: Plan, pasted: Words) -> list[str]:
    seconds, speed = plan.run.step_seconds, plan.tokens_per_second
    times = [_bill(plan), seconds and f"step {_amount(seconds)} s", speed and f"{format_rate(speed)} tokens/s"]
    lines = [
        ": ".join(filter(None, [_hardware(plan), plan.layout])),
        ", ".join(time for time in times if time),
        _memory(plan),
        plan.lost_because and f"Behind plan 1: {plan.lost_because}",
        pasted(plan.overrides) or "(the job as it is)",
    ]
    return [line for line in lines if line]


def _memory(plan: Plan) -> str:
    room = "headroom" if plan.headroom_bytes >= 0 else "over by"
    parts = [
        f"{format_bytes(plan.peak_reserved_bytes)} reserved on rank {plan.run.worst_rank}",
        f"{room} {format_bytes(abs(plan.headroom_bytes))}",
    ]
    if plan.node_host_bytes >= 2**30:
        parts.append(f"host {format_bytes(plan.node_host_bytes)} per node")
    if plan.run.too_close_to_call:
        parts.append(f"too close to call: the need may be off by {format_bytes(plan.run.worst.uncertainty_bytes)}")
    if plan.tight:
        parts.append("tight: the allocator has to flush its cache")
    return ", ".join(parts)


def _front(result: Plans, by_price: bool) -> str:
    def merit(plan: Plan) -> str:
        if by_price:
            return f"cost {_amount(plan.total_cost or 0)}"
        speed = plan.tokens_per_second
        return f"{format_rate(speed)} tokens/s" if speed else f"{plan.relative_speed or 1:.0%} speed"

    rows = [
        f"   plan {number}  {_hardware(plan):>16}  {merit(plan):>18}  {format_bytes(plan.headroom_bytes):>11} free"
        for number, plan in enumerate(result.plans, 1)
        if plan.on_front
    ]
    title = f"{'Cost' if by_price else 'Speed'} against headroom, without the plans that another beats on every count:"
    return "\n".join([title, *rows, ""])


def _what_fills(plan: Plan) -> list[str]:
    rank = plan.run.worst
    sizes = {role.replace("_", " "): size for role, size in rank.at_peak.items()}
    sizes["reserved but unused"] = rank.peak_reserved_bytes - rank.peak_allocated_bytes
    sizes["context and communicators (estimate)"] = rank.overhead_bytes
    large = sorted(
        ((size, name) for name, size in sizes.items() if size * 100 > rank.peak_reserved_bytes), reverse=True
    )
    lines = ["What fills it:", *(f"   {format_bytes(size):>11}  {name}" for size, name in large)]
    for tensors in rank.largest[:3]:
        what = f"{tensors.count} x {tensors.dtype}{list(tensors.shape)} in {tensors.module or tensors.where}"
        lines.append(f"   of which {format_bytes(tensors.bytes)}: {what}")
    return lines

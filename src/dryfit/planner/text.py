"""The planner's result on a terminal."""

from collections.abc import Callable
from typing import Any

import click

from dryfit.planner.results import Plan, Plans
from dryfit.trace.units import format_bytes

_FAILURES_SHOWN = 3
Words = Callable[[dict[str, Any]], str]


def print_plans(result: Plans, pasted: Words, command: Words) -> None:
    """``pasted`` gives a plan's overrides as options, and ``command`` the whole command that runs it.

    Lines are never wrapped, so that they can be copied.
    """
    best = result.plans[0] if result.plans else result.closest
    assert best is not None and best.run.device is not None
    click.secho(_headline(result, f"{best.run.world_size} x {best.run.device.name}"), bold=True, fg=_colour(result))
    for number, plan in enumerate(result.plans, 1):
        click.echo(f"\n{number}. {_figures(plan)}\n   {pasted(plan.overrides) or '(the job as it is)'}")
    if result.closest is not None:
        click.echo(f"\nClosest: {_figures(result.closest)}\n   {pasted(best.overrides) or '(the job as it is)'}")
        click.echo("\n".join(_what_fills(result.closest)))
    click.echo()
    for note in result.notes:
        click.echo(note)
    for failure in result.failures[:_FAILURES_SHOWN]:
        reason = failure.error.strip().splitlines()[-1]
        click.echo(f"Failed to simulate {pasted(failure.overrides)}\n   {reason[:200]}")
    failed = f", of which {len(result.failures)} failed" if result.failures else ""
    click.echo(f"Simulated {result.simulated} configurations in full{failed}.")
    if result.plans:
        click.echo("Step times are estimates at the device's peak rates, for ranking: real steps take longer.")
        click.echo(f"Next, for the full report and its assumptions:\n   {command(best.overrides)}")
    elif result.answer is not None:
        click.echo("Only this one value was varied. Save memory elsewhere first; for a job file, `dryfit plan` does.")
    else:
        click.echo("Next: plan again with a larger --world-size or --gpu, or with fewer pins.")


def _colour(result: Plans) -> str:
    return "green" if result.fits else "red"


def _headline(result: Plans, hardware: str) -> str:
    answer, count = result.answer, len(result.plans)
    if not result.fits:
        return f"Nothing that was tried fits {hardware}."
    if answer is None:
        return f"{count} plans fit {hardware}, best first." if count > 1 else f"1 plan fits {hardware}."
    beyond = "" if answer.beyond is None else f" ({answer.beyond} does not)"
    return f"The {answer.question} that {'fit' if 'devices' in answer.question else 'fits'}: {answer.value}{beyond}."


def _figures(plan: Plan) -> str:
    room = "headroom" if plan.headroom_bytes >= 0 else "over by"
    parts = [
        f"{format_bytes(plan.peak_reserved_bytes)} reserved on rank {plan.run.worst_rank}",
        f"{room} {format_bytes(abs(plan.headroom_bytes))}",
        f"estimated step {plan.estimated_step_seconds:.3g} s",
    ]
    if plan.host_peak_bytes >= 2**30:
        parts.append(f"host {format_bytes(plan.host_peak_bytes)} per rank")
    if plan.tight:
        parts.append("tight: the allocator has to flush its cache")
    return ", ".join(parts)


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

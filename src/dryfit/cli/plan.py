"""``dryfit plan``: search for configurations that fit."""

import json
import shlex
from dataclasses import replace
from typing import Any

import click

from dryfit.cli.job_options import JobCommand, JobWords, as_options, job_options
from dryfit.cli.progress import search_progress, unwinding_on_termination

NO_PLAN_FITS = 3


@click.command("plan", cls=JobCommand, options_metavar="[OPTIONS] JOB.yaml [--KEY=VALUE]... | SCRIPT [ARGS]...")
@click.option("--top", type=int, default=3, show_default=True, metavar="N", help="How many plans to look for.")
@click.option(
    "--pin", "pins", multiple=True, metavar="KEY", help="Keep a key or section as the job has it. Repeatable."
)
@click.option("--headroom", default="0", metavar="SIZE", help="Memory that a plan must leave free, such as 2GiB.")
@click.option("--find", metavar="WHAT", help="Change one thing only: micro-batch, seq-len or devices.")
@click.option("--vary", metavar="ARG", help="Find the largest value of a script's argument, by name or position.")
@click.option("--values", metavar="A:B[:STEP]", help="The values that --vary may try; also a list such as 1,2,4.")
@job_options("--oom", "--out")
@click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON document.")
def command(
    words: JobWords,
    top: int,
    pins: tuple[str, ...],
    headroom: str,
    find: str | None,
    vary: str | None,
    values: str | None,
    as_json: bool,
    **options: str | None,
) -> int:
    """Find configurations that fit, best first.

    \b
      dryfit plan job.yaml
      dryfit plan job.yaml --accelerator.tp_size=1 --pin enable_offload
      dryfit plan job.yaml --find seq-len
      dryfit plan --vary=--batch-size train.py --batch-size 8

    The model, sequence length and global batch stay as given, and so does any key set as --KEY=VALUE. Every plan
    shown was simulated in full. Exit status: 0 a plan fits, 1 the simulation failed, 2 bad input, 3 none fits.
    """
    from dryfit.job import JobSource
    from dryfit.planner.api import Request, pinned_keys, varied_keys_in
    from dryfit.planner.text import print_plans

    named = [name for pin in pins for name in ([pin] if "=" in pin else pin.split(","))]
    valued = [(pinned_keys(key)[0], text) for key, _, text in (name.partition("=") for name in named if "=" in name)]
    words = replace(words, overrides=[*words.overrides, *valued])
    overridden = varied_keys_in(words.applied_to(JobSource(), options))
    kept = [name for name in named if "=" not in name]
    request = Request(words.source(options), top, kept, overridden, headroom, find, vary, values)
    with unwinding_on_termination(), search_progress() as on_progress:
        result = request.run(on_progress)

    def run_command(overrides: dict[str, Any]) -> str:
        return words.repeated("run", options, overrides)

    if as_json:
        click.echo(json.dumps(result.to_json(), indent=2))
    else:
        print_plans(result, lambda overrides: shlex.join(overrides.get("args") or as_options(overrides)), run_command)
    return 0 if result.fits else NO_PLAN_FITS

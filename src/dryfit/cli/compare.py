"""dryfit compare"""

import json
from pathlib import Path

import click

OUTSIDE_TOLERANCE = 3


def _share(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    percent = text.strip().endswith("%")
    try:
        share = float(text.strip().removesuffix("%")) / (100 if percent else 1)
    except ValueError:
        share = -1
    # A bare 2 could mean 2% or 200%.
    if not 0 <= share < (float("inf") if percent else 1):
        raise click.BadParameter(f"{text!r} is not a share. Give a percentage such as 2%, or a fraction such as 0.02.")
    return share


@click.command("compare")
@click.argument("a", type=click.Path(path_type=Path))
@click.argument("b", type=click.Path(path_type=Path))
@click.option("--rank", type=click.IntRange(min=0), help="The rank to compare. Default: the worst of each.")
@click.option(
    "--tolerance",
    metavar="SHARE",
    callback=_share,
    help="Exit with 3 if peak allocated or reserved differs by more, such as 2% or 0.02.",
)
@click.option("--all", "everything", is_flag=True, help="List every difference.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
def command(a: Path, b: Path, rank: int | None, tolerance: float | None, everything: bool, as_json: bool) -> int:
    """Show what moved between two runs or snapshots."""
    from dryfit.reports.compare import compare
    from dryfit.reports.compare_text import print_comparison

    comparison = compare(a, b, rank, tolerance)
    if as_json:
        click.echo(json.dumps(comparison.to_json()))
    else:
        print_comparison(comparison, everything)
    return OUTSIDE_TOLERANCE if comparison.within_tolerance is False else 0

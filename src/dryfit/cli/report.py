"""dryfit report"""

from pathlib import Path

import click


@click.command("report")
@click.argument("path", metavar="RUN|SNAPSHOT", type=click.Path(path_type=Path))
@click.option("--html", metavar="FILE", type=click.Path(path_type=Path), help="Also write a page that works offline.")
@click.option("--all", "everything", is_flag=True, help="List every rank and assumption, past one screen.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
def command(path: Path, html: Path | None, everything: bool, as_json: bool) -> int:
    """Explain a saved run or a real CUDA snapshot."""
    from dryfit.reports.api import load
    from dryfit.reports.text import show_run

    if html is None:
        return show_run(load(path), as_json, everything)

    from dryfit.reports.html import write_page

    status = show_run(write_page(path, html), as_json, everything, offer_page=False)
    click.echo(f"Wrote {html}", err=True)
    return status

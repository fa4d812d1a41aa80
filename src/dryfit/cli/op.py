"""``dryfit op``: explain, audit, scaffold and coverage."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dryfit.errors import InputError
from dryfit.ops.calls import parse_call
from dryfit.ops.results import document

if TYPE_CHECKING:
    from dryfit.ops.output.page import Page

FOUND_WRONG_RULE = 3
_SCRIPT_FOLDER = Path("outputs/op_audit")
_PATH = click.Path(path_type=Path)
_TORCH = click.option("--torch", type=_PATH, help="A PyTorch source tree to read.")
_MINDSPORE = click.option("--mindspore", type=_PATH, help="A MindSpore source tree or unpacked wheel to read.")
_HYPER_PARALLEL = click.option("--hyper-parallel", type=_PATH, help="A HyperParallel checkout.")
_JSON = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
_MARKDOWN = click.option("--markdown", is_flag=True, help="Print Markdown.")


@click.group()
def command() -> None:
    """Analyse how operators shard in DTensor and HyperParallel.

    \b
    A NAME is torch.sum, F.linear, Tensor.view, aten.addmm.default or mint.matmul.
    A CALL adds arguments: 'torch.sum(f32[6,12,18], 1)'. idx(24)[6,12] holds indices below 24.
    """


def _printer(as_json: bool, markdown: bool) -> Callable[[Any, Callable[[], "Page"]], None]:
    if as_json and markdown:
        raise InputError("Choose one of --json and --markdown.")

    def show(result: Any, page: Callable[[], "Page"]) -> None:
        if as_json:
            click.echo(json.dumps(document(result), indent=1))
        elif markdown:
            click.echo(page().markdown(), nl=False)
        else:
            page().print()

    return show


@command.command()
@click.argument("operator", metavar="NAME|CALL")
@click.option("--mesh", metavar="AXES", help="A named mesh, such as dp=2,tp=4.")
@click.option("--layout", "layouts", multiple=True, help="Once for each tensor, in order: 'S(0),R' or 'dp,None'.")
@_TORCH
@_MINDSPORE
@_HYPER_PARALLEL
@_MARKDOWN
@_JSON
def explain(operator: str, as_json: bool, markdown: bool, **options: Any) -> None:
    """Show an operator's interface, kernels and sharding rules."""
    from dryfit.ops.api import explain_op
    from dryfit.ops.output.explanation import explanation_page

    show = _printer(as_json, markdown)
    result = explain_op(operator, **options)
    show(result, lambda: explanation_page(result))


@command.command()
@click.argument("calls", metavar="[CALL]...", nargs=-1)
@click.option("--against", type=click.Choice(["dtensor", "hyper-parallel"], case_sensitive=False), required=True)
@click.option("--scaffold", "added", type=_PATH, multiple=True, help="A scaffold's folder, to load over the checkout.")
@click.option("--out", type=_PATH, help=f"Where the scripts go.  [default: {_SCRIPT_FOLDER}; with --json, nowhere]")
@_TORCH
@_MINDSPORE
@_HYPER_PARALLEL
@_MARKDOWN
@_JSON
def audit(calls: tuple[str, ...], against: str, out: Path | None, as_json: bool, markdown: bool, **trees: Any) -> int:
    """Run a framework's rules against the truth. Without a CALL, sweep all that can be sampled."""
    from dryfit.ops.audit.script_files import check_folder, save_scripts
    from dryfit.ops.output.progress import progress_bar

    show = _printer(as_json, markdown)
    parsed = [parse_call(text) for text in calls]
    folder = out or (None if as_json else _SCRIPT_FOLDER)
    if trees["added"] and against == "dtensor":
        raise InputError("--scaffold holds HyperParallel classes. Use it with --against hyper-parallel.")
    if out:
        check_folder(out)

    from dryfit.ops.audit.run import audit as run_audit
    from dryfit.ops.output.findings import audit_page
    from dryfit.ops.subject import Sources

    with progress_bar(shown=len(calls) != 1) as on_progress:
        result = run_audit(parsed, against, Sources.open(**trees), on_progress)
    if folder:
        save_scripts(result, folder)
    show(result, lambda: audit_page(result))
    return FOUND_WRONG_RULE if result.wrong else 0


@command.command()
@click.argument("operator", metavar="NAME|CALL")
@click.option("--out", type=_PATH, required=True, help="The folder to write into. Nothing in it is overwritten.")
@_TORCH
@_MINDSPORE
@_HYPER_PARALLEL
@_MARKDOWN
@_JSON
def scaffold(operator: str, out: Path, as_json: bool, markdown: bool, **trees: Any) -> None:
    """Write a HyperParallel class, its YAML entry and its test."""
    show, call = _printer(as_json, markdown), parse_call(operator)

    from dryfit.ops.hyper_parallel.scaffold import scaffold as write_scaffold
    from dryfit.ops.output.findings import scaffold_page
    from dryfit.ops.subject import Sources

    sources = Sources.open(**trees)
    result = write_scaffold(call, out, sources)
    assert sources.checkout is not None
    package = sources.checkout.package
    show(result, lambda: scaffold_page(result, out, package))


@command.command()
@click.argument("run", type=click.Path(path_type=Path, exists=True))
@_TORCH
@_HYPER_PARALLEL
@_MARKDOWN
@_JSON
def coverage(run: Path, as_json: bool, markdown: bool, **trees: Any) -> None:
    """List the operators of a saved run that lack a sharding rule."""
    from dryfit.ops.coverage import coverage as find_coverage
    from dryfit.ops.output.findings import coverage_page
    from dryfit.ops.subject import Sources

    show = _printer(as_json, markdown)
    result = find_coverage(run, Sources.open(mindspore=None, **trees))
    show(result, lambda: coverage_page(result))

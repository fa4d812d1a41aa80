"""Writes a class, a YAML entry and a test for one operator, and audits them."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from dryfit.errors import DryfitError, InputError
from dryfit.ops import scripts
from dryfit.ops.audit.cases import placements_to_try
from dryfit.ops.audit.one_call import audit_hyper_parallel
from dryfit.ops.audit.results import Missing
from dryfit.ops.calls import Call
from dryfit.ops.dtensor import internals
from dryfit.ops.hyper_parallel import checkout as checkouts
from dryfit.ops.hyper_parallel.advice import advise, takes_tensor_list
from dryfit.ops.hyper_parallel.checkout import OPS_PACKAGE, Checkout, Entry
from dryfit.ops.hyper_parallel.class_code import TableClass, subclass_code
from dryfit.ops.hyper_parallel.rule_table import build_table
from dryfit.ops.hyper_parallel.runner import Trial, observe
from dryfit.ops.hyper_parallel.target import Target
from dryfit.ops.isolation import isolated
from dryfit.ops.mindspore import tree as mindspore_tree
from dryfit.ops.results import Advice, Placements, Source
from dryfit.ops.subject import Sources, Subject, dispatch_key, find_subject, target_of
from dryfit.ops.truth import arguments
from dryfit.ops.truth.search import Truth, find_rules


@dataclass(frozen=True)
class Scaffold:
    """``rules`` are those of ``call`` that the class was seen to give, and ``missing`` those that it refuses."""

    call: str
    key: str
    class_name: str
    generation: int
    advice: Advice
    files: tuple[str, ...]
    rules: tuple[str, ...]
    missing: tuple[Missing, ...]
    notes: tuple[str, ...]


def scaffold(call: Call, out: Path, sources: Sources) -> Scaffold:
    if sources.checkout is None:
        raise InputError(f"A scaffold is written for a checkout's generation. {checkouts.HOW_TO_SUPPLY}")
    internals.preload()
    subject = find_subject(call, sources)
    result, texts = isolated(_prepare, subject, out, sources)
    _write_new(out, texts)
    return result


def _prepare(subject: Subject, out: Path, sources: Sources) -> tuple[Scaffold, dict[str, str]]:
    checkout = sources.checkout
    assert checkout is not None
    truth = find_rules(subject.runnable) if subject.runnable else None
    if truth is None or truth.obstacle:
        raise InputError(f"{subject.name} has no rules to write: {truth.obstacle if truth else subject.obstacle}.")
    target, notes = _target(subject, truth, sources)
    stem = scripts.identifier(target.key)
    while checkout.symbols.file_of(f"{OPS_PACKAGE}.parallel_{stem}"):
        stem += "_op"  # The checkout's own file would be imported in its place.
    names = (f"parallel_{stem}.py", f"yaml/{stem}_ops.yaml", f"test_parallel_{stem}.py")
    _refuse_to_overwrite(out, names)
    variants = arguments.telling_variants(arguments.variant_truths(truth), truth)
    recommended = advise(truth, variants, checkout, target)
    class_name = "".join(word.capitalize() for word in stem.split("_")) + "DistributedOp"
    entry = Entry(target.key, class_name, f"parallel_{stem}", "", Source(str(out / names[1]), 1))
    if base := recommended.reusable:
        entry = replace(entry, suffix=base.suffix)
        code = subclass_code(entry, base)
    else:
        entry, code = _table_class(entry, checkout, target, truth, recommended.advice)
        notes.append(
            "The class derives from DistributedOp and looks rules up in a verified table; other calls are refused."
        )
    config = {"dist_op_name": f"_{stem}_dist_op", **entry.config}
    texts = {names[0]: code, names[1]: yaml.safe_dump({target.key: config}, sort_keys=False)}
    label = str(replace(truth.operation.call, name=subject.name))
    given, missing = isolated(_check, checkout, target, label, truth, texts)
    added = (entry, "os.path.dirname(os.path.abspath(__file__))")
    data = truth.checker.draws.first.flavour.source
    title = f"Checks the rules of {label} against the whole call, on two CPU ranks."
    texts[names[2]] = scripts.hyper_parallel_script(title, checkout, target, truth, list(given), data, added)
    files = tuple(str(out / name) for name in names)
    rules = tuple(f"{','.join(inputs)} -> {','.join(outputs)}" for inputs, outputs in given.items())
    notes = [*subject.notes, *truth.notes, *notes]
    return Scaffold(
        label, target.key, class_name, checkout.generation, recommended.advice, files, rules, missing, tuple(notes)
    ), texts


def _target(subject: Subject, truth: Truth, sources: Sources) -> tuple[Target, list[str]]:
    assert sources.checkout is not None
    key, guess = dispatch_key(subject, sources, truth)
    if key is None:
        hint = "" if sources.mint else f" {mindspore_tree.HOW_TO_SUPPLY}"
        raise InputError(f"The name that HyperParallel would dispatch {subject.name} on is not known.{hint}")
    target = target_of(key, subject)
    if target is None or not truth.operation.parameters:
        raise InputError(
            f"The arguments that {key} is dispatched with cannot be told from those of {subject.name}, "
            "so a class for it could not be checked. Scaffold the equivalent torch operator, and adapt that."
        )
    support = sources.checkout.support(key)
    if support and support.path != "yaml":
        raise InputError(
            f"{key} is on the {support.path} list at {support.source}, so no class is asked. Remove it there first."
        )
    notes = [guess] if guess else []
    if support:
        notes.append(f"The checkout already has an entry for {key}, at {support.source}: replace it with this one.")
    return target, notes


def _table_class(entry: Entry, checkout: Checkout, target: Target, truth: Truth, advice: Advice) -> tuple[Entry, str]:
    operation = truth.operation
    parameters = [name for name, _ in target.primitive] if target.primitive else [p.name for p in operation.parameters]
    second, listed = checkout.generation == 2, takes_tensor_list(operation)
    needs_shapes = second or (bool(advice.suffix) and not listed)
    table = build_table(truth, [name for name in parameters if name != "out"], needs_shapes, target.primitive is None)
    # The Reshape and Slice paths drop every other argument, so the table does their work in get_expand_impl.
    suffix = "" if second else "WithTupleExpand" if listed else "" if table.named_sizes is None else "WithShape"
    entry = replace(entry, suffix=suffix)
    return entry, TableClass(checkout, entry, operation, parameters, table).code()


def _check(
    checkout: Checkout, target: Target, label: str, truth: Truth, texts: dict[str, str]
) -> tuple[dict[Placements, Placements], tuple[Missing, ...]]:
    """Loads the files in the checkout and audits them, so that nothing wrong is ever written."""
    with tempfile.TemporaryDirectory(prefix="dryfit-") as folder:
        _write_new(Path(folder), texts)
        extended = Checkout(checkout.package, (Path(folder).resolve(),))
        audit = audit_hyper_parallel(extended, target, {label: truth})
        [(behaviours, _)] = observe(extended, [Trial(target, truth, placements_to_try(truth, 0, even_only=True)[0])])
    given = {each.inputs: each.outputs for each in behaviours if each.error is None}
    if audit.wrong or not given:
        problem = audit.wrong[0].problem if audit.wrong else behaviours[0].error
        raise DryfitError(
            f"No class that passes the audit could be made for {label}, so nothing was written: {problem}"
        )
    return given, tuple(audit.missing)


def _refuse_to_overwrite(out: Path, names: tuple[str, ...]) -> None:
    if taken := [str(out / name) for name in names if (out / name).exists() or (out / name).is_symlink()]:
        raise InputError(f"{', '.join(taken)} would be overwritten, so nothing was written. Choose another --out.")


def _write_new(out: Path, texts: dict[str, str]) -> None:
    """All files or none."""
    written = []
    try:
        for name, text in texts.items():
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            with (out / name).open("x", encoding="utf-8") as file:
                written.append(out / name)
                file.write(text)
    except OSError as error:
        for path in written:
            path.unlink()
        raise InputError(f"Cannot write into {out}: {error}. Choose another --out.") from error

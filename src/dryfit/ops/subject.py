"""From what the user typed to a call that can be run."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from dryfit.errors import InputError, first_line
from dryfit.ops import signatures
from dryfit.ops.calls import Call, unknown_name
from dryfit.ops.hyper_parallel.checkout import Checkout, open_checkout
from dryfit.ops.hyper_parallel.target import Target, primitive_target
from dryfit.ops.isolation import Crashed, isolated
from dryfit.ops.mindspore import probe
from dryfit.ops.mindspore import tree as mindspore_tree
from dryfit.ops.mindspore.reader import NAMESPACES, MintFunction, MintReader, reader_of
from dryfit.ops.pytorch import names, opinfo, samples
from dryfit.ops.pytorch import tree as torch_tree
from dryfit.ops.pytorch.operation import Operation, needs_data
from dryfit.ops.pytorch.scaling import scaled_down, shapes_without_data
from dryfit.ops.pytorch.tracing import dispatch_name
from dryfit.ops.results import Overload
from dryfit.ops.truth.data import NotRunnable, first_draw
from dryfit.ops.truth.search import Truth

PathLike = str | Path | None
_SECONDS_TO_SAMPLE = 120


@dataclass(frozen=True)
class Sources:
    torch: torch_tree.TorchTree
    mint: MintReader | None
    checkout: Checkout | None

    @classmethod
    def open(
        cls, torch: PathLike, mindspore: PathLike, hyper_parallel: PathLike, added: tuple[Path, ...] = ()
    ) -> "Sources":
        def path(value: PathLike) -> Path | None:
            return None if value is None else Path(value).expanduser().resolve()

        tree = mindspore_tree.open_tree(path(mindspore))
        return cls(
            torch_tree.open_tree(path(torch)),
            reader_of(tree) if tree else None,
            open_checkout(path(hyper_parallel), added),
        )


@dataclass
class Subject:
    """``operation`` is the call in torch, and ``runnable`` the same at a size that can be run.

    Where they are None, ``obstacle`` says why.
    """

    name: str
    call: Call | None
    overloads: list[Overload]
    mint: MintFunction | None = None
    sampled: bool = False
    operation: Operation | None = None
    runnable: Operation | None = None
    obstacle: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def overload(self) -> Overload | None:
        found = self.call and signatures.matching_overload(self.overloads, self.call)
        return found or next(iter(self.overloads), None)


def find_subject(call: Call, sources: Sources, primitive: str | None = None) -> Subject:
    """Raises InputError for an unknown name, an invalid call, or one too large to run.

    A bare name is sampled so that it takes the compiled overload of ``primitive``, if it has one.
    """
    subject = _mint_subject(call, sources) if call.is_mint else _torch_subject(call, sources)
    torch_name = names.torch_equivalent(call.name) if call.is_mint else call.name
    if torch_name is None or names.find_function(torch_name) is None:
        subject.obstacle = "the installed torch has no equivalent operator to run"
        return subject
    if call.is_mint:
        subject.notes.append(
            f"MindSpore lacks CPU kernels for many operators, so shapes and rules come from {torch_name}."
        )
    if call.bare:
        sample = find_sample(torch_name, subject.overloads if call.is_mint else [], primitive)
        if sample is None:
            subject.obstacle = f"no sample arguments were found; give a call, as in {call.name}(f32[6,12], ...)"
            return subject
        subject.call, subject.sampled = replace(sample.call, name=call.name), True
    assert subject.call is not None
    subject.operation = Operation.of(replace(subject.call, name=torch_name))
    subject.runnable, subject.obstacle = isolated(_runnable, subject.operation, subject)
    if subject.runnable and subject.runnable.call != subject.operation.call:
        subject.notes.append(f"The call is too large to run, so the rules were found on {subject.runnable.call}.")
    return subject


def _torch_subject(call: Call, sources: Sources) -> Subject:
    overloads = sources.torch.overloads(call.name) if call.name.startswith(("torch.", "F.", "Tensor.", "aten.")) else []
    only_in_tree = sources.torch.root != torch_tree.INSTALLED and overloads
    if names.find_function(call.name) is None and not only_in_tree:
        raise unknown_name(call.name, names.known_names())
    return Subject(call.name, None if call.bare else call, overloads)


def _mint_subject(call: Call, sources: Sources) -> Subject:
    if sources.mint is None:
        if call.name.rpartition(".")[0] not in NAMESPACES or names.torch_equivalent(call.name) is None:
            raise InputError(f"{call.name} has no torch equivalent to go by. {mindspore_tree.HOW_TO_SUPPLY}")
        return Subject(call.name, None if call.bare else call, [])
    function = sources.mint.read(call.name)
    if function is None:
        raise unknown_name(call.name, sources.mint.function_names())
    subject = Subject(call.name, None if call.bare else call, list(function.overloads), function)
    if not call.bare and subject.overloads and not signatures.matching_overload(subject.overloads, call):
        raise _invalid(subject, "its arguments fit no signature")
    return subject


def find_sample(name: str, must_also_fit: list[Overload], primitive: str | None) -> Operation | None:
    """From the signature if that gives a call that runs, else from OpInfo."""
    overloads = torch_tree.open_tree().overloads(name)
    overloads += [each for each in must_also_fit if primitive and each.primitive == primitive]

    def fits(operation: Operation) -> bool:
        taken = signatures.matching_overload(must_also_fit, operation.call)
        return not must_also_fit or (taken is not None and (not primitive or taken.primitive in (None, primitive)))

    def from_opinfo(entry: opinfo.Entry) -> Operation | None:
        with suppress(opinfo.Unusable):
            return next(filter(fits, entry.operations(8, even=True)), None)
        return None

    with suppress(Crashed):
        if found := isolated(samples.sample, name, overloads, fits, seconds=_SECONDS_TO_SAMPLE):
            return found
    word = name.rpartition(".")[2]
    for entry in [e for e in opinfo.entries() or [] if e.info.name.rpartition(".")[2] == word and e.name == name]:
        with suppress(Crashed):
            if found := isolated(from_opinfo, entry, seconds=_SECONDS_TO_SAMPLE):
                return found
    return None


def _runnable(operation: Operation, subject: Subject) -> tuple[Operation | None, str | None]:
    small = scaled_down(operation)
    try:
        first_draw(small, precisions=(False,))
    except NotRunnable as error:
        cause = error.__cause__ or error
        lacks_kernel = isinstance(cause, NotImplementedError) or "not implemented for" in str(cause)
        if not lacks_kernel and not (subject.mint and isinstance(cause, TypeError)):
            raise _invalid(subject, first_line(cause)) from error
        try:
            first_draw(small)
        except NotRunnable:
            return None, f"torch cannot run it on a CPU: {first_line(cause)}"
    whole = shapes_without_data(operation)
    if small is not operation and isinstance(whole, Exception) and not needs_data(whole):
        raise _invalid(subject, first_line(whole))
    return small, None


def _invalid(subject: Subject, problem: str) -> InputError:
    lines = [f"\n  {subject.name}{signatures.signature_text(each.parameters)}" for each in subject.overloads[:8]]
    return InputError(f"{subject.call} is not a valid call: {problem}" + "\nIt takes:" * bool(lines) + "".join(lines))


def dispatch_key(subject: Subject, sources: Sources, truth: Truth | None) -> tuple[str | None, str | None]:
    """The name that HyperParallel dispatches the call on, and a note if that is a guess."""
    if not subject.name.startswith("mint."):
        seen = truth and dispatch_name(truth.operation, truth.checker.draws.first.tensors)
        return seen or subject.name.removeprefix("aten.").rpartition(".")[2], None
    primitives = [kernel.name for kernel in subject.mint.kernels] if subject.mint else []
    if subject.overload and subject.overload.primitive:
        return subject.overload.primitive, None
    if len(primitives) < 2:
        return next(iter(primitives), None), None
    assert sources.mint is not None
    if sources.mint.tree.installed and subject.runnable:
        [seen] = probe.first_primitives(str(replace(subject.runnable.call, name=subject.name)))
        if seen and seen != "Cast":  # A cast only prepares an argument.
            return seen, None
    word = subject.name.rpartition(".")[2].replace("_", "")
    likeliest = min(primitives, key=lambda name: (not name.lower().startswith(word), name.lower() != word))
    return likeliest, f"{subject.name} can reach {', '.join(primitives)}; {likeliest} was taken by its name."


def target_of(key: str, subject: Subject) -> Target | None:
    """None where the Primitive's arguments cannot be told from the call's."""
    if not subject.name.startswith("mint."):
        return Target(key)
    if not (subject.mint and subject.overload and subject.runnable and key in subject.mint.primitive_parameters):
        return None
    of_primitive, compiled = subject.mint.primitive_parameters[key], subject.overload.primitive is not None
    return primitive_target(key, of_primitive, subject.overload.parameters, subject.runnable, compiled)

"""The verified rules of an operator over many calls, as the table that a scaffolded class looks up."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice, product
from typing import Any

from dryfit.ops.calls import Path
from dryfit.ops.hyper_parallel.advice import takes_tensor_list
from dryfit.ops.placements import AVG, MAX, MIN, any_sharded, shard_dim
from dryfit.ops.pytorch.operation import Operation
from dryfit.ops.pytorch.samples import runs
from dryfit.ops.pytorch.scaling import is_small, resized, sizes_in
from dryfit.ops.results import Placements
from dryfit.ops.signatures import is_dim
from dryfit.ops.truth.arguments import NO_EFFECT_ON_VALUES, other_values
from dryfit.ops.truth.checker import Verified
from dryfit.ops.truth.compare import as_array
from dryfit.ops.truth.data import NotRunnable, first_draw
from dryfit.ops.truth.rewrites import Divided, LocalSize, RemappedIndices, Shifted
from dryfit.ops.truth.search import Truth, find_rules

_MOST_CASES = 100
# Twice a prime, so that no window or group fits a shard by luck.
_OTHER_SIZES = (6, 10, 14, 22, 26, 34, 38, 46)
_LIST_LENGTHS = (1, 2, 3)

# The number of dims of each output, and "S(1),R" to "P(sum) divide:bias".
Case = tuple[tuple[int, ...], dict[str, str]]


@dataclass
class RuleTable:
    """``named_sizes`` is None if the class sees no shapes, only the number of dims."""

    deciding: list[str]
    named_sizes: set[int] | None
    cases: dict[str, Case] = field(default_factory=dict)

    def key(self, operation: Operation) -> str:
        """The same as ``_case`` in the generated class."""
        named = self.named_sizes or ()
        words = [f"[{','.join(str(size) if size in named else '*' for size in s.shape)}]" for s in operation.tensors]
        for name in self.deciding:
            value = operation.arguments.get(name)
            words.append(f"{name}={tuple(value) if isinstance(value, list | tuple) else value}")
        return " ".join(words)


def build_table(truth: Truth, visible: list[str], needs_shapes: bool, torch_helpers: bool) -> RuleTable:
    """``visible`` are the parameters that are dispatched. Without ``torch_helpers``, no rewrite may use torch."""
    operation = truth.operation
    integers = {
        leaf
        for path, leaf in operation.call.leaves()
        if type(leaf) is int and not is_dim(operation.named_path(path)[0])
    }
    named = (sizes_in(operation) & integers) | {size for size in sizes_in(operation) if size <= 3}
    if not runs(_other_sizes(operation, named)):
        named = sizes_in(operation)

    known: dict[Any, Case | None] = {}

    def case_of(call: Operation) -> Case | None:
        """A negative dim repeats a positive one, which shows in equal results."""
        with suppress(NotRunnable):
            results = tuple((output.shape, as_array(output).tobytes()) for output in first_draw(call).outputs)
            same = (repr({name: value for name, value in call.arguments.items() if not is_dim(name)}), results)
            if same not in known:
                known[same] = _case(call, named, torch_helpers)
            return known[same]
        return None

    own = case_of(operation)
    tensors = {str(operation.named_path(path)[0]) for path in operation.tensor_paths}
    attributes = [name for name in visible if name not in tensors and name not in NO_EFFECT_ON_VALUES]
    deciding = [name for name in attributes if _decides(operation, name, own, case_of)]
    table = RuleTable(deciding, named | {1} if needs_shapes or named else None)
    if takes_tensor_list(operation) and not needs_shapes:
        table.named_sizes = None
    for call in islice(_calls(operation, deciding), _MOST_CASES):
        if table.key(call) not in table.cases and (case := case_of(call)):
            table.cases[table.key(call)] = case
    return table


def _decides(operation: Operation, name: str, own: Case | None, case_of: Callable[[Operation], Case | None]) -> bool:
    """An argument that could not be varied decides, to be safe."""
    if name in ("eps", "ignore_index"):
        return False
    values = other_values(operation, name) if name in operation.arguments else []
    others = [
        case for value in values if runs(call := operation.with_argument(name, value)) and (case := case_of(call))
    ]
    if is_dim(name) or not others or own is None:
        return True
    return any(ndims != own[0] or not rules.items() >= own[1].items() for ndims, rules in others)


def _other_sizes(operation: Operation, kept: set[int]) -> Operation:
    changed = sorted(sizes_in(operation) - kept)
    return resized(operation, dict(zip(changed, _OTHER_SIZES, strict=False)), integers=False)


def _calls(operation: Operation, deciding: list[str]) -> Iterator[Operation]:
    """The call, then with other values of its dims and flags, then with other numbers of dims and tensors."""
    yield operation
    for shaped in _other_ranks(operation):
        reach = len(shaped.tensors[0].shape) + 1
        pools = {}
        for name in (name for name in deciding if name in operation.arguments):
            value = operation.arguments[name]
            if is_dim(name) and (value is None or type(value) is int):
                pools[name] = list(dict.fromkeys([value, *range(reach), *range(-1, -reach - 1, -1)]))
            elif isinstance(value, bool | str) or is_dim(name):
                pools[name] = [value, *other_values(shaped, name)]
        for values in product(*pools.values()):
            call = shaped
            for name, value in zip(pools, values, strict=True):
                call = call if value == operation.arguments[name] else call.with_argument(name, value)
            if runs(call) and is_small(call, factor=10):
                yield call


def _other_ranks(operation: Operation) -> Iterator[Operation]:
    everything = range(len(operation.tensors))
    yield operation
    for which in dict.fromkeys([range(1), everything]):
        yield operation.with_tensors(
            replace(spec, shape=spec.shape[1:], values=None) if index in which and len(spec.shape) > 1 else spec
            for index, spec in enumerate(operation.tensors)
        )
        yield operation.with_batch_dim(which, size=4)
    if takes_tensor_list(operation):
        name = str(operation.named_path(operation.tensor_paths[0])[0])
        yield from (operation.with_argument(name, operation.tensors[:1] * count) for count in _LIST_LENGTHS)


def _case(operation: Operation, named: set[int], torch_helpers: bool) -> Case | None:
    """The rules that also hold at other sizes, since the class will not look at them."""
    with suppress(NotRunnable):
        truth = find_rules(operation, _worth_a_line)
        if truth.obstacle:
            return None
        rules = _lines(truth, torch_helpers)
        other = _other_sizes(operation, named)
        if other.call != operation.call and runs(other):
            rules = dict(
                rules.items()
                & _lines(find_rules(other, lambda inputs: ",".join(inputs) in rules), torch_helpers).items()
            )
        else:
            # At the same sizes a window can fit two and three ranks, and not four.
            fragile = [r for r in truth.rules if r.uneven is False and not r.rewrite and any_sharded(r.outputs)]
            rules = {
                inputs: line for inputs, line in rules.items() if inputs not in [",".join(r.inputs) for r in fragile]
            }
        ordered = sorted(rules.items(), key=lambda item: ("P(" in item[0], item[0]))
        return tuple(output.ndim for output in truth.checker.draws.first.outputs), dict(ordered)
    return None


def _worth_a_line(inputs: Placements) -> bool:
    """Partial maxima and minima depend on the sign of every scalar, and mixed averages would only swell the table."""
    return not {MAX, MIN} & set(inputs) and (AVG not in inputs or len(inputs) == 1 or set(inputs) == {AVG})


def _lines(truth: Truth, torch_helpers: bool) -> dict[str, str]:
    lines = {}
    for each in truth.useful:
        words = _rewrite_words(truth.operation, each, torch_helpers) if each.rule.rewrite else []
        if words is not None:
            lines[",".join(each.rule.inputs)] = " ".join([",".join(each.rule.outputs), *words])
    return lines


def _rewrite_words(operation: Operation, verified: Verified, torch_helpers: bool) -> list[str] | None:
    """The rewrite as the generated class reads it, or None if it has no helper for it."""

    def target(path: Path) -> str:
        return ".".join(map(str, operation.named_path(path)))

    rewrite = verified.local_call
    dims = map(shard_dim, verified.rule.inputs)
    sharded = [
        f"{target(path)}:{dim}" for path, dim in zip(operation.tensor_paths, dims, strict=True) if dim is not None
    ]
    if any(each.kind == "variadic" for each in operation.parameters):
        return None
    if isinstance(rewrite, Divided):
        return [f"divide:{target(path)}" for path in rewrite.paths]
    if isinstance(rewrite, LocalSize):
        return [f"scale:{target(rewrite.path)}"]
    if len(sharded) != 1 or "." in sharded[0]:
        return None
    if isinstance(rewrite, Shifted):
        return [f"shift:{rewrite.name}:{rewrite.sign}:{sharded[0]}"]
    if isinstance(rewrite, RemappedIndices) and torch_helpers and len(rewrite.path) == 1:
        in_place = operation.call.name.endswith("_") or "ignore_index" in operation.arguments
        return (
            None if in_place else [f"remap:{target(rewrite.path)}:{'write' if rewrite.writes else 'read'}:{sharded[0]}"]
        )
    return None

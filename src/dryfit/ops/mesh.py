"""A call on a named mesh: the cheapest way from given layouts to ones for which a rule holds on every axis."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product

from dryfit.errors import InputError
from dryfit.ops.calls import DTYPES, TensorSpec
from dryfit.ops.placements import (
    AVG,
    PARTIALS,
    REPLICATE,
    SUM,
    Split,
    any_sharded,
    is_partial,
    reduction,
    shard,
    shard_dim,
)
from dryfit.ops.results import Collective, MeshPlan, Output, Placements, Rule, TensorLayout
from dryfit.ops.signatures import split_commas

_MOST_AXES = 5
_MOST_RANKS = 2**20
_NOTATIONS = "Give a placement for each mesh axis, as in 'S(0),R', or an axis for each tensor dim, as in 'dp,None'."


def parse_mesh(mesh: str | Mapping[str, int]) -> dict[str, int]:
    pairs = [part.partition("=")[::2] for part in mesh.split(",")] if isinstance(mesh, str) else list(mesh.items())
    axes = {str(name).strip(): str(size).strip() for name, size in pairs}
    valid = all(name.isidentifier() and name not in ("None", "R") and size.isdecimal() for name, size in axes.items())
    if not axes or not valid or len(axes) < len(pairs) or not all(map(int, axes.values())):
        raise InputError(f"--mesh {mesh} must name each axis once, with a size of 1 or more, as in dp=2,tp=4.")
    if len(axes) > _MOST_AXES or math.prod(map(int, axes.values())) > _MOST_RANKS:
        raise InputError(f"--mesh {mesh} is too large: it may have {_MOST_AXES} axes and {_MOST_RANKS:,} ranks.")
    return {name: int(size) for name, size in axes.items()}


def parse_layout(text: str, axes: dict[str, int], name: str, spec: TensorSpec) -> Placements:
    """DTensor's notation or HyperParallel's, as one placement for each axis."""
    bare = re.sub(r"""["'\s]""", "", text)
    items = split_commas(bare)
    if len(items) == 1 and bare.startswith(("(", "[")) and (len(spec.shape) != 1 or bare[0] == "[" or "(" in bare[1:]):
        items = split_commas(bare[1:-1])
    placements = [_placement(item, len(spec.shape)) for item in items]
    problem = f"--layout {text!r} does not suit {name}, which is {spec} on a mesh of {', '.join(axes)}"
    if items and all(placements):
        if len(items) != len(axes):
            raise InputError(f"{problem}: it has {len(items)} placements for {len(axes)} axes. {_NOTATIONS}")
        return tuple(filter(None, placements))
    by_dim = [[axis for axis in re.split(r"[+,()]", item) if axis not in ("", "None")] for item in items]
    used = [axis for own in by_dim for axis in own]
    if len(by_dim) != len(spec.shape) or not set(used) <= set(axes) or len(set(used)) < len(used):
        raise InputError(f"{problem}. {_NOTATIONS}")
    if any(own != [axis for axis in axes if axis in own] for own in by_dim):
        raise InputError(f"{problem}: axes that share a dim must come in the mesh's order.")
    return tuple(next((shard(dim) for dim, own in enumerate(by_dim) if axis in own), REPLICATE) for axis in axes)


def _placement(item: str, ndim: int) -> str | None:
    if re.fullmatch(r"R|Replicate(\(\))?", item):
        return REPLICATE
    if found := re.fullmatch(r"S(?:hard)?\((?:dim=)?(-?\d+)\)", item):
        return shard(int(found[1]) % ndim) if -ndim <= int(found[1]) < ndim else None
    found = re.fullmatch(r"P(?:artial)?(?:\((\w*)\))?", item)
    partial = found and f"P({found[1] or 'sum'})"
    return partial if partial in PARTIALS else None


def local_shape(shape: tuple[int, ...], placements: Sequence[str], axes: dict[str, int]) -> tuple[int, ...]:
    local = list(shape)
    for dim, ranks in zip(map(shard_dim, placements), axes.values(), strict=True):
        if dim is not None:
            local[dim] = Split(ranks).sizes(local[dim])[0]
    return tuple(local)


def layout_of(name: str, shape: tuple[int, ...], placements: Placements, axes: dict[str, int]) -> TensorLayout:
    def in_dtensor(placement: str) -> str:
        if is_partial(placement):
            return f'Partial("{reduction(placement)}")'
        return "Replicate()" if placement == REPLICATE else f"Shard({shard_dim(placement)})"

    by_axis = dict(zip(axes, placements, strict=True))
    aliases = [tuple(axis for axis in axes if by_axis[axis] == shard(dim)) or ("None",) for dim in range(len(shape))]
    hyper = f"layout({', '.join(repr(own[0] if len(own) == 1 else own) for own in aliases)})".replace("'", '"')
    hyper += "".join(f", partial {reduction(p)} on {axis}" for axis, p in by_axis.items() if is_partial(p))
    dtensor = f"[{', '.join(map(in_dtensor, placements))}]"
    return TensorLayout(name, shape, placements, dtensor, hyper, local_shape(shape, placements, axes))


def redistribution(
    name: str, spec: TensorSpec, old: Placements, new: Placements, axes: dict[str, int]
) -> list[Collective]:
    """Inner axes cut the pieces of outer ones, so they are undone first and redone last."""
    now = list(old)
    steps = []

    def outer_settled(axis: int, placement: str) -> bool:
        return all((now[outer] == placement) == (new[outer] == placement) for outer in range(axis))

    def can_cut(axis: int) -> bool:
        target = new[axis]
        return shard_dim(target) is not None and outer_settled(axis, target) and target not in now[axis + 1 :]

    def move(axis: int, kind: str, target: str) -> None:
        label, ranks = list(axes.items())[axis]
        held = math.prod(local_shape(spec.shape, now, axes)) * DTYPES[spec.dtype][1]
        shares = {"slice": 0, "all_gather": ranks, "all_reduce": 2}.get(kind, 1)
        if ranks > 1:
            steps.append(
                Collective(name, kind, label, f"{now[axis]} to {target}", held, held * shares * (ranks - 1) // ranks)
            )
        now[axis] = target

    for axis in range(len(axes)):
        if now[axis] == REPLICATE and can_cut(axis):
            move(axis, "slice", new[axis])
    for axis in reversed(range(len(axes))):
        sharded = shard_dim(now[axis]) is not None
        if now[axis] == REPLICATE or (now[axis] == new[axis] and (not sharded or outer_settled(axis, now[axis]))):
            continue
        if now[axis] != new[axis] and can_cut(axis):
            move(axis, "all_to_all" if sharded else "reduce_scatter", new[axis])
        else:
            move(axis, "all_gather" if sharded else "all_reduce", REPLICATE)
    for axis in range(len(axes)):
        if now[axis] != new[axis]:
            move(axis, "slice", new[axis])
    return steps


def plan_mesh(
    axes: dict[str, int],
    layouts: Sequence[str],
    tensors: dict[str, TensorSpec],
    outputs: Sequence[Output],
    rules: Sequence[Rule],
    holds: Callable[[tuple[Rule, ...]], bool],
) -> MeshPlan:
    """``holds`` has the last word on a rule for each axis. Without ``layouts``, sample ones are chosen."""
    if layouts and len(layouts) != len(tensors):
        raise InputError(
            f"The call has {len(tensors)} tensors ({', '.join(tensors)}) and {len(layouts)} layouts were given. "
            "Repeat --layout once for each tensor, in order."
        )
    specs = list(tensors.values())
    given = [parse_layout(text, axes, *item) for text, item in zip(layouts, tensors.items(), strict=False)]
    options = [[rule for rule in rules if _reachable(rule, [own[axis] for own in given])] for axis in range(len(axes))]

    def steps_to(chosen: tuple[Rule, ...]) -> list[Collective]:
        rows = zip(tensors.items(), given, _by_tensor([rule.inputs for rule in chosen]), strict=False)
        return [step for (name, spec), old, new in rows for step in redistribution(name, spec, old, new, axes)]

    def cost(chosen: tuple[Rule, ...]) -> tuple[int, ...]:
        steps = steps_to(chosen)
        idle_axes = 0 if given else len(axes) - len({rule for rule in chosen if any_sharded(rule.inputs)})
        return sum(step.sent_bytes for step in steps), len(steps), idle_axes, sum(bool(rule.rewrite) for rule in chosen)

    possible = [chosen for chosen in product(*options) if _compose(chosen, specs, axes)]
    chosen = next(filter(holds, sorted(possible, key=cost)))
    needed = _by_tensor([rule.inputs for rule in chosen])

    def described(placements: list[Placements]) -> tuple[TensorLayout, ...]:
        return tuple(
            layout_of(name, spec.shape, own, axes)
            for (name, spec), own in zip(tensors.items(), placements, strict=True)
        )

    names = ["output"] if len(outputs) == 1 else [f"output {index}" for index in range(len(outputs))]
    results = zip(names, outputs, _by_tensor([rule.outputs for rule in chosen]), strict=True)
    steps = steps_to(chosen)
    return MeshPlan(
        axes,
        described(given or needed),
        described(needed),
        tuple(layout_of(name, output.shape, own, axes) for name, output, own in results),
        tuple(steps),
        sum(step.sent_bytes for step in steps),
        tuple(f"on {axis}, {rule.rewrite}" for axis, rule in zip(axes, chosen, strict=True) if rule.rewrite),
    )


def _by_tensor(by_axis: list[Placements]) -> list[Placements]:
    return list(zip(*by_axis, strict=True))


def _reachable(rule: Rule, given: list[str]) -> bool:
    """No collective makes a Partial."""
    return all(
        not is_partial(needed) or given[index : index + 1] == [needed] for index, needed in enumerate(rule.inputs)
    )


def _compose(chosen: tuple[Rule, ...], specs: list[TensorSpec], axes: dict[str, int]) -> bool:
    for placements in _by_tensor([rule.outputs for rule in chosen]):
        if len({SUM if p == AVG else p for p in placements if is_partial(p)}) > 1:
            return False  # The order of a sum and a maximum would matter.
    return all(rule.uneven or even for rule, even in zip(chosen, _evenness(chosen, specs, axes), strict=True))


def _evenness(chosen: tuple[Rule, ...], specs: list[TensorSpec], axes: dict[str, int]) -> Iterator[bool]:
    """For each axis, whether all axes together cut evenly the dims that it shards."""
    for rule in chosen:
        sharded = [(index, dim) for index, dim in enumerate(map(shard_dim, rule.inputs)) if dim is not None]
        ways = [
            math.prod(
                ranks for other, ranks in zip(chosen, axes.values(), strict=True) if other.inputs[index] == shard(dim)
            )
            for index, dim in sharded
        ]
        yield all(specs[index].shape[dim] % count == 0 for (index, dim), count in zip(sharded, ways, strict=True))

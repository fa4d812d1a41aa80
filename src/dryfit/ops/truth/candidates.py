"""The input placements worth trying."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, islice, product

from dryfit.ops.calls import TensorSpec
from dryfit.ops.placements import AVG, MAX, MIN, PARTIALS, REPLICATE, SUM, shard
from dryfit.ops.results import Placements


def partials_of(spec: TensorSpec, integers_are_indices: bool) -> tuple[str, ...]:
    if spec.is_float:
        return (SUM, AVG) if spec.dtype.startswith("c") else PARTIALS
    if spec.dtype in ("bool", "u8") or spec.below or spec.values is not None or integers_are_indices:
        return ()
    return (SUM, MAX, MIN)


def shards_of(spec: TensorSpec) -> list[str]:
    return [shard(dim) for dim, size in enumerate(spec.shape) if size > 1]


def input_choices(specs: Sequence[TensorSpec], integers_are_indices: bool, limit: int) -> tuple[list[Placements], bool]:
    """Every combination if there are at most ``limit``, else the likeliest; and whether it is every one."""
    partials = [partials_of(spec, integers_are_indices) for spec in specs]
    options = [[REPLICATE, *shards_of(spec), *own] for spec, own in zip(specs, partials, strict=True)]
    if math.prod(map(len, options)) <= limit:
        return list(product(*options)), True
    uniform = [
        tuple(placement if placement in own else REPLICATE for own in options)
        for placement in dict.fromkeys(chain(*options))
    ]
    alone = [
        tuple(placement if other == index else REPLICATE for other in range(len(specs)))
        for index, own in enumerate(options)
        for placement in own
    ]
    families = [equal_size_shards(specs)]
    families += [product(*([REPLICATE, kind][: 1 + (kind in own)] for own in partials)) for kind in PARTIALS]
    families += [_shards_with(SUM, specs, partials), product(*([REPLICATE, *shards_of(spec)] for spec in specs))]
    likeliest = dict.fromkeys(chain(uniform, alone, *(islice(family, limit) for family in families)))
    return list(likeliest)[:limit], False


def equal_size_shards(specs: Sequence[TensorSpec]) -> Iterator[Placements]:
    """Dims that are sharded together nearly always have one size."""
    for size in sorted({size for spec in specs for size in spec.shape if size > 1}):
        options = [[*(shard(d) for d, own in enumerate(spec.shape) if own == size), REPLICATE] for spec in specs]
        yield from product(*options)


def _shards_with(kind: str, specs: Sequence[TensorSpec], partials: list[tuple[str, ...]]) -> Iterator[Placements]:
    for shards in equal_size_shards(specs):
        pairs = zip(shards, partials, strict=True)
        yield from product(*([kind, REPLICATE] if p == REPLICATE and kind in own else [p] for p, own in pairs))

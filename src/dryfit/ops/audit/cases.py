"""What an audit feeds a framework, and how it judges what comes back."""

from dataclasses import dataclass

import numpy as np
import torch

from dryfit.ops.placements import Split, is_partial, shard_dim
from dryfit.ops.results import Placements
from dryfit.ops.truth.candidates import input_choices
from dryfit.ops.truth.compare import Expected, as_array
from dryfit.ops.truth.data import TIES, Draw
from dryfit.ops.truth.search import Truth

RANKS = Split(2)
# A framework may use another algorithm than the whole call does, and an alarm must not come from rounding.
SLACK = 1000


@dataclass(frozen=True)
class Fault:
    """``data`` is the kind of data that showed it, as source text where there is one."""

    inputs: Placements
    outputs: Placements
    problem: str
    data: str | None


def placements_to_try(truth: Truth, limit: int, even_only: bool = False) -> tuple[list[Placements], bool]:
    """The inputs of every true rule, then the rest up to ``limit``; and whether that is all there are."""
    specs = truth.operation.tensors
    choices, complete = input_choices(specs, truth.checker.draws.first.bound is not None, limit)
    choices = list(dict.fromkeys([*(rule.inputs for rule in truth.rules), *choices]))
    if even_only:
        choices = [c for c in choices if all(size % RANKS.ranks == 0 for size in truth.checker.sharded_sizes(c))]
    return choices, complete


def doubting_draws(truth: Truth) -> list[Draw]:
    """For an answer that is right on the first draw though no such rule holds. A script can make each of them."""
    draws = [draw for draw in truth.checker.draws.further() if draw.flavour.source and draw.is_finite]
    return [draw for draw in draws if draw.flavour is TIES or draw.flavour.scale > 1]


def mismatch(draw: Draw, full_tensors: list[torch.Tensor]) -> str | None:
    """How results that were gathered differ from the whole result, or None."""
    if len(full_tensors) != len(draw.outputs):
        return f"it returns {len(full_tensors)} tensors and the whole call returns {len(draw.outputs)}"
    for index, (expected, found) in enumerate(zip(draw.expected, full_tensors, strict=True)):
        if problem := difference(expected, as_array(found)):
            return f"output {index} {problem}" if len(full_tensors) > 1 else f"the result {problem}"
    return None


def difference(expected: Expected, found: np.ndarray) -> str | None:
    if found.shape != expected.shape:
        return f"has shape {list(found.shape)} where the whole has {list(expected.shape)}"
    with np.errstate(all="ignore"):
        if expected.equals(np.where(expected.finite, found, expected.values), slack=SLACK):
            return None
        error = np.abs(found - expected.values)[expected.finite]
    return "holds NaN where the whole does not" if np.isnan(error).any() else f"is off by up to {error.max():.3g}"


def pieces_mismatch(draw: Draw, outputs: Placements, by_rank: list[list[np.ndarray]]) -> str | None:
    """The same for local results and the placements that they are labelled with."""
    if any(len(pieces) != len(draw.outputs) for pieces in by_rank):
        return f"it returns {len(by_rank[0])} tensors and the whole call returns {len(draw.outputs)}"
    for index, (expected, placement, *pieces) in enumerate(zip(draw.expected, outputs, *by_rank, strict=True)):
        with np.errstate(all="ignore"):
            if expected.made_by(placement, pieces, None, SLACK):
                continue
        name = f"output {index}" if len(outputs) > 1 else "the result"
        shape, whole = list(pieces[0].shape), list(expected.shape)
        if shard_dim(placement) is None and shape != whole:
            return f"{name} is labelled {placement}, but a rank holds {shape} of {whole}"
        joined = "reducing" if is_partial(placement) else "joining" if shard_dim(placement) is not None else "reading"
        return f"{name} is labelled {placement}, but {joined} the ranks' pieces does not give the whole"
    return None

"""Runs calls through a checkout's real dispatcher, on its torch platform, in two gloo processes."""

import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist

from dryfit.errors import DryfitError, first_line
from dryfit.ops.audit.cases import RANKS, Fault, doubting_draws, pieces_mismatch
from dryfit.ops.hyper_parallel.checkout import Checkout, Entry
from dryfit.ops.hyper_parallel.target import Target
from dryfit.ops.isolation import Crashed, each_isolated
from dryfit.ops.placements import REPLICATE, is_partial, reduction, shard, shard_dim
from dryfit.ops.pytorch.operation import Operation, tensors_in
from dryfit.ops.results import Behaviour, Placements
from dryfit.ops.truth.compare import as_array, can_combine
from dryfit.ops.truth.data import Draw
from dryfit.ops.truth.search import Truth

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_SECONDS = 300
_COLLECTIVE_TIMEOUT = timedelta(seconds=60)


@dataclass(frozen=True)
class Trial:
    """``entry`` is registered under the target's key first, in place of what the checkout has."""

    target: Target
    truth: Truth
    choices: Sequence[Placements]
    entry: Entry | None = None


@dataclass(frozen=True)
class _Answer:
    labels: Placements
    pieces: list[np.ndarray]


def load(checkout: Checkout) -> None:
    """Imports the checkout, which changes torch, so call it in a fork."""
    if "hyper_parallel.core.shard._op_dispatch" in sys.modules:
        return
    os.environ["HYPER_PARALLEL_PLATFORM"] = "torch"
    sys.dont_write_bytecode = True  # The checkout is only read.
    sys.modules["mindspore"] = None  # type: ignore[assignment]  # Some classes import it on use, which takes seconds.
    sys.path[:0] = map(str, checkout.added)
    try:
        spec = spec_from_file_location("hyper_parallel", checkout.package / "__init__.py")
        assert spec is not None and spec.loader is not None
        sys.modules["hyper_parallel"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["hyper_parallel"])
        import_module("hyper_parallel.core.shard._op_dispatch")
        for entry in checkout.added_entries.values():
            _register(entry.key, entry)
    except Exception as error:
        raise Crashed(f"{checkout.package} does not import: {type(error).__name__}: {first_line(error)}") from error


def _dispatcher() -> Any:
    # HyperParallel has no public way to its dispatcher or its layout caches.
    return sys.modules["hyper_parallel.core.shard._op_dispatch"]._OP_DISPATCHER


def _register(key: str, entry: Entry) -> None:
    getattr(import_module(entry.module), entry.class_name)(key)
    _dispatcher().layout_infer_ops[key] = entry.config


class _Rank:
    def __init__(self, checkout: Checkout, rank: int, store: Path) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
        dist.init_process_group("gloo", f"file://{store}", _COLLECTIVE_TIMEOUT, RANKS.ranks, rank)
        self.rank = rank
        self.types = import_module(checkout.core_module("placement_types"))
        self.tensors = import_module(checkout.core_module("dtensor"))
        meshes = import_module(checkout.core_module("device_mesh"))
        self.mesh = meshes.init_device_mesh("cpu", (RANKS.ranks,), mesh_dim_names=("tp",))

    def answers(self, trial: Trial) -> list[list[_Answer] | str]:
        """For each choice an error, or the answers on the first draw and then on those that doubt it."""
        if trial.entry:
            _register(trial.target.key, trial.entry)
        known = {(rule.inputs, rule.outputs) for rule in trial.truth.rules}
        found: list[list[_Answer] | str] = []
        for inputs in trial.choices:
            run = partial(self._run, trial.target, trial.truth.operation, inputs)
            try:
                first = run(trial.truth.checker.draws.first)
                doubted = trial.truth.comparable and (inputs, first.labels) not in known
                found.append([first, *map(run, doubting_draws(trial.truth) if doubted else [])])
            except Exception as error:
                found.append(first_line(error))
        return found

    def _run(self, target: Target, operation: Operation, inputs: Placements, draw: Draw) -> _Answer:
        self._forget_layouts()
        pieces = zip(draw.local(inputs, RANKS, self.rank), inputs, strict=True)
        tensors = [
            self.tensors.DTensor.from_local(piece.clone(), self.mesh, [self._placement(p)]) for piece, p in pieces
        ]
        if target.primitive is None:
            outputs = operation.run(tensors)
        else:
            args, _ = Operation(target.primitive_call(operation), ()).fill(tensors)
            outputs = tensors_in(_dispatcher().dispatch(target.stand_in(operation), args, {}))
        if not all(isinstance(output, self.tensors.DTensor) for output in outputs):
            raise TypeError("it returns a plain local tensor, without a layout")
        labels = tuple(self._label(output.placements[0]) for output in outputs)
        return _Answer(labels, [as_array(output.to_local()) for output in outputs])

    def _forget_layouts(self) -> None:
        """Classes change cached layouts in place, which would make an answer depend on the calls before it."""
        getattr(self.tensors, "_LAYOUT_CACHE", {}).clear()
        if manager := getattr(sys.modules["hyper_parallel.core.shard._op_dispatch"], "LayoutCacheManager", None):
            manager.get_instance().clear_cache()

    def _placement(self, placement: str) -> Any:
        dim = shard_dim(placement)
        if dim is not None:
            return self.types.Shard(dim)
        return self.types.Partial(reduction(placement)) if is_partial(placement) else self.types.Replicate()

    def _label(self, placement: Any) -> str:
        if isinstance(placement, self.types.Shard):
            return shard(placement.dim)
        return f"P({placement.reduce_op})" if isinstance(placement, self.types.Partial) else REPLICATE


def observe(checkout: Checkout, trials: Sequence[Trial]) -> list[tuple[list[Behaviour], list[Fault]]]:
    """For each trial, what HyperParallel does with each choice of placements. Run it isolated."""
    load(checkout)

    def on_rank(rank: int, store: Path) -> list[list[list[_Answer] | str]]:
        own = _Rank(checkout, rank, store)
        answers = [own.answers(trial) for trial in trials]
        dist.barrier()
        return answers

    by_rank = {}
    with tempfile.TemporaryDirectory(prefix="dryfit-") as folder:
        tasks = [partial(on_rank, rank, Path(folder) / "store") for rank in range(RANKS.ranks)]
        for rank, result in each_isolated(tasks, RANKS.ranks, _SECONDS):
            if isinstance(result, DryfitError):
                raise Crashed(f"HyperParallel could not be run: {result}")
            by_rank[rank] = result
    results = []
    for trial, *answers in zip(trials, *(by_rank[rank] for rank in range(RANKS.ranks)), strict=True):
        judged = [_judge(trial.truth, inputs, own) for inputs, *own in zip(trial.choices, *answers, strict=True)]
        results.append(([behaviour for behaviour, _ in judged], [fault for _, fault in judged if fault]))
    return results


def _judge(truth: Truth, inputs: Placements, by_rank: list[Any]) -> tuple[Behaviour, Fault | None]:
    if errors := [answer for answer in by_rank if isinstance(answer, str)]:
        return Behaviour(inputs, error=errors[0]), None
    behaviour = Behaviour(inputs, by_rank[0][0].labels)
    if not truth.comparable or not all(map(can_combine, behaviour.outputs)):
        return behaviour, None
    draws = [truth.checker.draws.first, *(doubting_draws(truth) if len(by_rank[0]) > 1 else [])]
    for draw, *answers in zip(draws, *by_rank, strict=False):
        if problem := pieces_mismatch(draw, behaviour.outputs, [answer.pieces for answer in answers]):
            return replace(behaviour, wrong=problem), Fault(inputs, behaviour.outputs, problem, draw.flavour.source)
    return behaviour, None

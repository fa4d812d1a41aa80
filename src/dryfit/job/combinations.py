"""Refuses, by name, sizes that do not divide and features that cannot work together."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dryfit.job.problems import KeyProblem, divisors, listed
from dryfit.job.sections import Accelerator
from dryfit.job.values import MAX_LISTED_RANKS, MAX_WORLD_SIZE

if TYPE_CHECKING:
    from dryfit.job.spec import Job

WORLD = "dry_run.virtual_world_size"


def check_world(world: int, sizes: Accelerator) -> None:
    used = {name: size for name in ("tp_size", "cp_size", "pp_size") if (size := getattr(sizes, name)) > 1}
    keys = tuple(f"accelerator.{name}" for name in used)
    if world > MAX_WORLD_SIZE:
        raise KeyProblem(WORLD, f"the sizes make a world of {world:,}; the limit is {MAX_WORLD_SIZE:,}.", keys)
    product = sizes.tp_size * sizes.cp_size * sizes.pp_size
    if world % product:
        factors = " x ".join(f"{name} {size}" for name, size in used.items())
        fitting = sorted({max(world // product, 1) * product, (world // product + 1) * product})
        raise KeyProblem(
            keys[0],
            f"{factors} does not divide the world of {world}. "
            f"Use a world size of {' or '.join(map(str, fitting))}, or sizes whose product divides {world}.",
        )


def check(job: Job) -> None:
    _check_subject(job)
    _check_ranks(job)
    _check_routing(job)
    if job.model is not None:
        _check_sharding(job)
        _check_batch(job)
        _check_pipeline(job)
        _check_features(job)


def _check_subject(job: Job) -> None:
    named = [name for name in ("model", "script", "module") if getattr(job, name) is not None]
    if not named:
        raise KeyProblem("model", "is missing. A job needs `model: {config_path: ...}` or `script: train.py`.")
    if len(named) > 1:
        raise KeyProblem(named[1], f"a job has either {named[0]} or {named[1]}, not both.")
    if job.model is None:
        return
    if not (job.model.config_path or job.model.target):
        raise KeyProblem("model", "needs config_path (a config.json, a folder or a hub id) or _target_.")
    if job.args:
        raise KeyProblem("args", "are a script's arguments, and this job has a model instead.")
    if job.dry_run.steps == 0:
        raise KeyProblem("dry_run.steps", "0 runs a script to its end, but a model's training has none. Use 2 or more.")


def _check_ranks(job: Job) -> None:
    ranks, world = job.dry_run.ranks, job.dry_run.virtual_world_size
    if ranks == "all" and world > MAX_LISTED_RANKS:
        raise KeyProblem("dry_run.ranks", f"at most {MAX_LISTED_RANKS:,} ranks are simulated in one run. Use auto.")
    outside = [rank for rank in ranks if not 0 <= rank < world] if isinstance(ranks, list) else []
    if outside:
        raise KeyProblem(
            "dry_run.ranks",
            f"rank {listed(outside)} is outside the world of {world}, whose ranks are 0 to {world - 1}. "
            f"Name other ranks, or set --world-size ({WORLD}).",
        )


def _check_routing(job: Job) -> None:
    loads, ep = job.moe_routing.source_expert_loads, job.accelerator.ep_size
    if job.moe_routing.mode != "explicit":
        return
    if loads is None:
        raise KeyProblem("moe_routing.mode", "explicit needs moe_routing.source_expert_loads, a load for each expert.")
    if job.model is not None and isinstance(loads[0], list) and len(loads) not in (1, ep):
        raise KeyProblem(
            "moe_routing.source_expert_loads",
            f"has {len(loads)} lists, but accelerator.ep_size is {ep}. Give one list, or one per expert-parallel rank.",
        )


def _check_sharding(job: Job) -> None:
    layout = job.topology
    data_ranks = layout.dp * layout.cp
    if data_ranks % layout.dp_shard:
        raise KeyProblem(
            "fsdp_config.dp_shard_size",
            f"{layout.dp_shard} does not divide the {data_ranks} data- and context-parallel ranks "
            f"(world {layout.world_size} / tp_size {layout.tp} / pp_size {layout.pp}). "
            f"Use one of {listed(divisors(data_ranks))}.",
        )
    if (layout.dp_shard * layout.tp) % layout.ep:
        raise KeyProblem(
            "accelerator.ep_size",
            f"{layout.ep} does not divide the {layout.dp_shard * layout.tp} ranks that hold one copy of the experts "
            f"(dp_shard_size {layout.dp_shard} x tp_size {layout.tp}, in a world of {layout.world_size}). "
            f"Use one of {listed(divisors(layout.dp_shard * layout.tp))}.",
        )


def _check_batch(job: Job) -> None:
    training, layout = job.training, job.topology
    unit = training.micro_batch_size * layout.dp
    if training.global_batch_size % unit:
        raise KeyProblem(
            "training.global_batch_size",
            f"{training.global_batch_size} is not a multiple of micro_batch_size {training.micro_batch_size} x "
            f"{layout.dp} data-parallel ranks. Use {(training.global_batch_size // unit + 1) * unit}, "
            f"or another multiple of {unit}.",
        )
    # Ring attention gives each rank one early and one late piece, so that causal work is even.
    if layout.cp > 1 and training.seq_len % (2 * layout.cp):
        raise KeyProblem(
            "training.seq_len",
            f"{training.seq_len} is not a multiple of 2 x cp_size = {2 * layout.cp}, as context parallelism needs.",
            ("accelerator.cp_size",),
        )
    if job.accelerator.sequence_parallel and training.seq_len % (layout.cp * layout.tp):
        raise KeyProblem(
            "training.seq_len",
            f"{training.seq_len} is not a multiple of cp_size x tp_size = {layout.cp * layout.tp}, "
            "as sequence_parallel needs.",
            ("accelerator.sequence_parallel",),
        )


def _check_pipeline(job: Job) -> None:
    sizes, layout = job.accelerator, job.topology
    if layout.pp == 1:
        if len(sizes.pp_layers or ()) > 1:
            raise KeyProblem("accelerator.pp_layers", "describes a pipeline, but accelerator.pp_size is 1.")
        return
    stages = layout.pp * sizes.pp_stages_per_rank
    if sizes.pp_schedule in ("gpipe", "1f1b") and sizes.pp_stages_per_rank > 1:
        raise KeyProblem(
            "accelerator.pp_schedule",
            f"{sizes.pp_schedule} runs one stage per rank, not {sizes.pp_stages_per_rank}. Use interleaved_1f1b.",
            ("accelerator.pp_stages_per_rank", "accelerator.pp_layers"),
        )
    if sizes.pp_layers is not None and len(sizes.pp_layers) != stages:
        raise KeyProblem(
            "accelerator.pp_layers",
            f"has {len(sizes.pp_layers)} entries for {stages} stages "
            f"(pp_size {layout.pp} x pp_stages_per_rank {sizes.pp_stages_per_rank}).",
        )
    if sizes.pp_schedule != "gpipe" and layout.accumulation < layout.pp:
        raise KeyProblem(
            "training.global_batch_size",
            f"gives {layout.accumulation} micro-batches, and pp_schedule {sizes.pp_schedule} needs at least "
            f"pp_size {layout.pp}. Use {layout.pp * layout.dp * job.training.micro_batch_size} or more.",
        )


def _check_features(job: Job) -> None:
    assert job.model is not None
    if job.topology.cp > 1 and job.model.attention != "sdpa":
        raise KeyProblem(
            "model.attention", f"{job.model.attention} cannot be combined with accelerator.cp_size. Use sdpa."
        )

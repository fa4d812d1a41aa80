"""A stand-in for the simulator: a toy world whose memory and time are known exactly."""

from dryfit.job import JobSource
from dryfit.job.model.model_config import model_shape
from dryfit.planner.api import Request, run_command
from dryfit.planner.simulator import ACTIVATIONS, Simulated
from dryfit.reports.parts import NodeHost
from dryfit.reports.results import Rank, Run, StepTime, Work

GIB = 2**30
JOB = {
    "model": "config.json",
    "training": {"global_batch_size": 16},
    "dry_run": {"gpu": "a100-40gb", "virtual_world_size": 8},
}


def result(job, need, compute=1.0, communication=0.0, transfer=0.0, bubble=0.0, tokens=None, peaks=None, **rank):
    usable = job.device.memory_bytes - GIB
    sizes = {f"peak_{kind}_bytes": int(need) for kind in ("requested", "allocated", "active", "reserved")}
    verdict = {"fits": int(need) <= usable, "headroom_bytes": usable - int(need), "usable_bytes": usable}
    rank = Rank(rank=0, at_peak={"activation": int(need)}, **({"work": Work()} | verdict | sizes | rank))
    parts = {"compute": compute, "communication": communication, "transfer": transfer, "bubble": bubble, "host": 0}
    seconds = {f"{name}_seconds": value for name, value in (parts | {"step": sum(parts.values())}).items()}
    time = StepTime.model_construct(
        **seconds, step=1, hidden_communication_seconds=0, tokens_per_step=tokens, error_range=(0, 0), left_out=()
    )
    run = Run(source="dry_run", ranks=[rank], world_size=job.topology.world_size, device={"name": job.device.name})
    sharing = min(job.topology.world_size, job.device.devices_per_node)
    on_host, limit = sharing * rank.host_peak_bytes, job.dry_run.host_memory
    host = NodeHost.model_construct(need_bytes=on_host, fits=None if limit is None else on_host <= limit)
    return Simulated(run.model_copy(update={"time": time if job.device.has_rates else None, "host": host}), {0: peaks})


def toy(job, activations=1.0, waste=0.0, uncertainty=0):
    """``waste`` is fragmentation, which no probe shows."""
    grid, checkpoints, device = job.topology, job.activation_checkpoint, job.device
    layers = (model_shape(job.model).layers or 32) / grid.pp
    saved, again = (
        x / checkpoints.every for x in {"none": (0, 0), "selective": (0.7, 0.6), "full": (0.93, 1)}[checkpoints.mode]
    )
    tokens = job.training.seq_len * job.training.micro_batch_size / (grid.cp * grid.tp)
    weights = (layers * 2.2e8 + 1e9 / grid.pp) / grid.tp
    state = 16 * weights / grid.dp_shard * (0.6 if job.optimizer.name == "sgd" else 1)
    on_host = state * (1 if job.fsdp_config.enable_offload else 0.5 if job.optimizer.swap else 0)
    kept = activations * 2e5 * tokens * layers * (1 - saved) * grid.pp
    swapped = kept * {"none": 0, "attention": 0.3, "all": 0.9}[job.activation_swap]
    gathered = 0 if job.fsdp_config.reshard_after_forward else 2 * weights
    resting = 1e9 + state - on_host
    # A shallow model peaks in the loss or in the embedding's reduction, and a deep one may not.
    at_loss = kept - swapped + tokens * 1.5e6 / job.model.loss_chunks
    places = {"loss": int(resting + gathered + at_loss), "reduction": int(resting + 3e9 / grid.tp)}
    passes = grid.accumulation * tokens
    extra = again + 0.1 * (job.model.loss_chunks > 1) + 0.15 * (grid.tp * grid.cp > 1)
    compute = passes * weights * grid.tp * 2 * (3 + extra) / (device.half_tflops * 5e11)
    compute *= 0.8 if job.model.compile else 1
    across_nodes = 4 if grid.dp_shard * grid.tp > device.devices_per_node else 1
    return result(
        job,
        max(places.values()) * (1 + waste),
        compute=compute,
        communication=(grid.dp_shard > 1) * grid.accumulation * weights * across_nodes * (1 if gathered else 2) / 1e11,
        transfer=(on_host + grid.accumulation * swapped) / 5e9,
        bubble=compute * (grid.pp - 1) / grid.accumulation,
        peaks={0: places, ACTIVATIONS: {"loss": int(at_loss)}},
        host_peak_bytes=int(on_host + swapped),
        parameter_bytes=int(state - on_host) // 4,
        uncertainty_bytes=uncertainty,
    )


def plan(job=JOB, simulate=toy, stated=(), **options):
    source, stated = JobSource.of(job).updated(dict(stated)), JobSource().updated(dict(stated))
    request = Request(source, lambda overrides: run_command([], source.updated(overrides)), stated, **options)
    return request.run(simulate=lambda job, with_peaks: simulate(job))

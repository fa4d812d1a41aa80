"""The estimated time of a step, for ranking plans. docs/planner.md explains the method."""

from dataclasses import dataclass

from dryfit.job import DeviceSpec, Job
from dryfit.reports.results import Collective, Rank, Run

LAUNCH_SECONDS = 5e-6  # the host's time to launch one kernel
HOP_SECONDS = 2e-6  # one hop of a ring
HOST_MEMORY_GBPS = 25  # one rank's share of its host's memory bandwidth


@dataclass(frozen=True)
class StepCost:
    """Seconds at the device's peak rates: an estimate for comparing plans, and less than a real step takes."""

    compute: float
    hidden_communication: float  # data-parallel collectives, which run beside compute
    exposed_communication: float
    host: float
    bubble: float  # the pipeline's idle time, as a fraction of its busy time

    @property
    def seconds(self) -> float:
        busy = max(self.compute, self.hidden_communication) + self.exposed_communication + self.host
        return busy * (1 + self.bubble)


def ring_seconds(device: DeviceSpec, nbytes: float, size: int, stride: int, calls: float) -> float:
    """All-gathers or reduce-scatters of ``nbytes`` in all, among ``size`` ranks that lie ``stride`` apart."""
    gbps = device.link_gbps
    if size * stride > device.devices_per_node:
        # The group's ranks in one node pool their network cards.
        gbps = min(gbps, device.network_gbps * max(device.devices_per_node // stride, 1))
    return nbytes * (size - 1) / size / (gbps * 1e9) + calls * (size - 1) * HOP_SECONDS


def exchange_seconds(device: DeviceSpec, nbytes: float, size: int, stride: int) -> float:
    """All-to-alls of ``nbytes`` from this rank, in which each rank has only its own network card."""
    nearby = min(size, max(device.devices_per_node // stride, 1))
    return nbytes / size * ((nearby - 1) / device.link_gbps + (size - nearby) / device.network_gbps) / 1e9


def compute_seconds(device: DeviceSpec, flops: dict[str, float], memory_bytes: float, kernels: float) -> float:
    def tflops(dtype: str) -> float:
        return device.float32_tflops if dtype.endswith(("float32", "float64")) else device.half_tflops

    arithmetic = sum(count / (tflops(dtype) * 1e12) for dtype, count in flops.items())
    return max(arithmetic + memory_bytes / (device.memory_gbps * 1e9), kernels * LAUNCH_SECONDS)


def host_seconds(device: DeviceSpec, moved_bytes: float, updated_bytes: float) -> float:
    """Copies to and from the host, and an optimizer on the host reading and writing its tensors."""
    return moved_bytes / (device.host_gbps * 1e9) + 2 * updated_bytes / (HOST_MEMORY_GBPS * 1e9)


def bubble(schedule: str, pp: int, stages_per_rank: int, micro_batches: int) -> float:
    idle = (pp - 1) / (stages_per_rank * micro_batches)
    return idle / 3 if schedule == "zero_bubble" else idle


def traced_cost(job: Job, run: Run) -> StepCost:
    """The cost of the slowest simulated rank, which the others wait for."""
    return max((_rank_cost(job, rank) for rank in run.ranks), key=lambda cost: cost.seconds)


def _rank_cost(job: Job, rank: Rank) -> StepCost:
    device, layout, work = job.device, job.topology, rank.work
    hidden = sum(_seconds(device, call) for call in work.collectives if _is_data_parallel(job, call))
    exposed = sum(_seconds(device, call) for call in work.collectives if not _is_data_parallel(job, call))
    on_host = sum(rank.host_at_peak.get(role, 0) for role in ("parameter", "gradient", "optimizer"))
    updated = (on_host or rank.host_peak_bytes) if job.fsdp_config.enable_offload else 0
    sizes = job.accelerator
    return StepCost(
        compute=compute_seconds(device, work.flops, work.memory_bytes, work.kernels),
        hidden_communication=hidden,
        exposed_communication=exposed,
        host=host_seconds(device, work.to_host_bytes + work.to_device_bytes, updated),
        bubble=bubble(sizes.pp_schedule, layout.pp, sizes.pp_stages_per_rank, max(layout.accumulation, 1)),
    )


def _kind(call: Collective) -> str:
    name = call.op.replace("_", "").lower()
    return next((kind for kind in ("alltoall", "allreduce", "send", "recv") if kind in name), "ring")


def _is_data_parallel(job: Job, call: Collective) -> bool:
    tensor_parallel = call.group_stride == 1 and call.group_size == job.accelerator.tp_size
    return _kind(call) in ("ring", "allreduce") and not tensor_parallel


def _seconds(device: DeviceSpec, call: Collective) -> float:
    kind, size, stride = _kind(call), max(call.group_size, 1), max(call.group_stride, 1)
    if kind == "alltoall":
        return exchange_seconds(device, call.bytes, size, stride)
    if kind in ("send", "recv"):
        same_node = size * stride <= device.devices_per_node
        return call.bytes / ((device.link_gbps if same_node else device.network_gbps) * 1e9)
    return ring_seconds(device, call.bytes, size, stride, call.count) * (2 if kind == "allreduce" else 1)

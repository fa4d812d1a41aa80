"""What to simulate: the job file, its overrides, the layout of ranks and the device. Free of torch."""

from dryfit.job.devices import DeviceSpec
from dryfit.job.source import JobSource, load_job
from dryfit.job.spec import Job
from dryfit.job.topology import Topology

__all__ = ["DeviceSpec", "Job", "JobSource", "Topology", "load_job"]

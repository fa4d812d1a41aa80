"""Which ranks to simulate."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dryfit.job.spec import Job


def first_ranks(job: Job) -> list[int]:
    layout, asked = job.topology, job.dry_run.ranks
    if asked == "all":
        return list(range(layout.world_size))
    if asked != "auto":
        return list(asked)
    return [stage * layout.ranks_per_stage for stage in range(layout.pp)]

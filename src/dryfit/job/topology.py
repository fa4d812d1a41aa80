"""How a job's ranks are laid out."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Topology:
    """Ranks form a (pp, dp, cp, tp) grid, with tp changing fastest.

    FSDP splits dp * cp into (dp_replicate, dp_shard). An expert-parallel group is ``ep`` consecutive ranks
    of dp_shard * tp. ``accumulation`` is the number of micro-batches per data-parallel rank and step.
    """

    world_size: int
    pp: int
    dp: int
    cp: int
    tp: int
    ep: int
    dp_replicate: int
    dp_shard: int
    accumulation: int

    @property
    def ranks_per_stage(self) -> int:
        return self.world_size // self.pp

"""Placements on one mesh axis, written ``R``, ``S(dim)`` and ``P(op)``, and the ways to cut a dim."""

from typing import NamedTuple

REPLICATE = "R"
SUM, AVG, MAX, MIN = PARTIALS = ("P(sum)", "P(avg)", "P(max)", "P(min)")


def shard(dim: int) -> str:
    return f"S({dim})"


def shard_dim(placement: str) -> int | None:
    return int(placement[2:-1]) if placement.startswith("S(") else None


def is_partial(placement: str) -> bool:
    return placement.startswith("P(")


def reduction(placement: str) -> str:
    return placement[2:-1]


def any_sharded(placements: tuple[str, ...]) -> bool:
    return any(placement.startswith("S(") for placement in placements)


def any_partial(placements: tuple[str, ...]) -> bool:
    return any(map(is_partial, placements))


def all_replicated(placements: tuple[str, ...]) -> bool:
    return all(placement == REPLICATE for placement in placements)


class Split(NamedTuple):
    """Cuts a dim as ``torch.chunk`` does or, if ``uneven``, in two with the first piece the larger."""

    ranks: int
    uneven: bool = False

    def sizes(self, size: int) -> list[int]:
        if self.uneven:
            first = min(size, size // 2 + 1)
            return [first, size - first]
        full = -(-size // self.ranks)
        return [max(0, min(full, size - rank * full)) for rank in range(self.ranks)]

    def span(self, size: int, rank: int) -> tuple[int, int]:
        """The offset and length of one rank's piece."""
        sizes = self.sizes(size)
        return sum(sizes[:rank]), sizes[rank]


UNEVEN = Split(2, uneven=True)

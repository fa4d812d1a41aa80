"""The cache of page-locked host memory (ATen/core/CachingHostAllocator.h)."""

from collections import defaultdict

from dryfit.allocator.config import AllocatorConfig


class PinnedCache:
    """Rounds requests up to a power of two and keeps freed blocks for requests of that size class."""

    def __init__(self) -> None:
        self._free: dict[int, list[int]] = defaultdict(list)

    def allocate(self, nbytes: int, config: AllocatorConfig) -> tuple[int, bool]:
        """The block's size, and whether it had to be taken from the system."""
        power = (nbytes - 1).bit_length()
        size = 1 << power if nbytes <= min(config.pinned_max_round, config.pinned_max_cached) else nbytes
        cached = self._free[power]
        for index in reversed(range(len(cached))):
            if cached[index] >= size:
                return cached.pop(index), False
        return size, True

    def free(self, size: int, config: AllocatorConfig) -> bool:
        """Whether the block goes back to the system."""
        if size > config.pinned_max_cached:
            return True
        self._free[(size - 1).bit_length()].append(size)
        return False

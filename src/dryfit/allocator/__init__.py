"""A model of PyTorch's CUDA caching allocator and pinned-memory cache. It never imports torch."""

from dryfit.allocator.config import AllocatorConfig, parse_alloc_conf

__all__ = ["AllocatorConfig", "parse_alloc_conf"]

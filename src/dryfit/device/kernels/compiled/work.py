"""The work of a generated kernel."""

from typing import Any

import torch

from dryfit.device.compat.compiler.tuning import KernelSource
from dryfit.device.core.callsite import assume
from dryfit.device.kernels.traffic import touched_bytes
from dryfit.device.values.content import GUESSED, computing, value_of
from dryfit.trace import Kernel


def describe(name: str, source: KernelSource, args: tuple[Any, ...], scheduled_bytes: int | None) -> Kernel:
    """`scheduled_bytes` is Inductor's count, which knows that a kernel may read only a part of a buffer."""
    tensors = {id(arg): arg for arg in args if isinstance(arg, torch.Tensor)}
    nbytes = scheduled_bytes or touched_bytes(tensors.values())
    if "arg_KV_NUM_BLKS" in source.parameters:
        return _flex_attention(name, dict(zip(source.parameters, args, strict=False)), nbytes)
    return Kernel(name, "host" if source.on_host else "memory", nbytes=nbytes)


def _flex_attention(name: str, named: dict[str, Any], nbytes: int) -> Kernel:
    # A tensor that is given twice is passed once, under its last name.
    value = named["arg_V"]
    key = named.get("arg_K", value)
    query = named.get("arg_Q", key)
    products = query.numel() // query.shape[-1] * key.shape[-2] * (query.shape[-1] + value.shape[-1])
    flops = products * (5 if "arg_DO" in named else 2) * _share_of_blocks(named)  # Backward recomputes the scores.
    return Kernel(name, "attention", round(flops), nbytes, str(query.dtype).removeprefix("torch."), variant="flex")


def _share_of_blocks(named: dict[str, Any]) -> float:
    """How much of the score matrix the block mask leaves to compute."""
    counts = [value_of(named[name]) for name in ("arg_KV_NUM_BLKS", "arg_FULL_KV_NUM_BLKS") if named[name].numel()]
    blocks_in_a_row = named["arg_KV_IDX"].shape[-1]
    if blocks_in_a_row == 1:
        return 1.0
    if any(count.flags & GUESSED for count in counts):
        assume("FlexAttention's block mask is unknown, and was timed as a causal one; memory does not depend on it")
        return 0.5
    with computing():
        return sum(count.get().float().mean().item() for count in counts) / blocks_in_a_row

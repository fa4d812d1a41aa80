"""Composite operators whose C++ asks whether a tensor is on CUDA, and so would take the wrong branch here."""

from collections.abc import Callable
from typing import Any

import torch

from dryfit.device import attention
from dryfit.device.registry import register

aten = torch.ops.aten
_Key = torch._C.DispatchKey
_DENSE = (_Key.CPU, _Key.PrivateUse1)


def _softmax(kernel: Any) -> Callable[..., torch.Tensor]:
    def softmax(tensor: torch.Tensor, dim: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        if tensor.dtype == torch.float16 and dtype == torch.float32:
            return kernel(tensor, dim, True)  # CUDA widens inside the kernel, with no copy.
        return kernel(tensor if dtype is None else tensor.to(dtype), dim, False)

    return softmax


def _can_share_data(left: torch.Tensor, right: torch.Tensor) -> bool:
    """``module.cuda()`` keeps its Parameter objects only if host and device tensors are interchangeable."""
    keys = [torch._C._dispatch_keys(tensor) for tensor in (left, right)]
    return keys[0].raw_repr() == keys[1].raw_repr() or all(any(map(own.has, _DENSE)) for own in keys)


def install() -> None:
    kernels: dict[str, Callable[..., Any]] = {
        "scaled_dot_product_attention": attention.scaled_dot_product_attention,
        "softmax.int": _softmax(aten._softmax.default),
        "log_softmax.int": _softmax(aten._log_softmax.default),
        "_has_compatible_shallow_copy_type": _can_share_data,
    }
    for name, kernel in kernels.items():
        for key in ("AutogradPrivateUse1", "PrivateUse1"):
            register(f"aten::{name}", key, kernel)
    register("aten::_fused_sdp_choice", "PrivateUse1", attention.choose)

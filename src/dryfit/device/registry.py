"""Registers the kernels: on PrivateUse1 for each operator that CUDA implements, and over the host's own."""

import re
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any

import torch

from dryfit.device import host, kernels, reading, resizing, transfers
from dryfit.device.host import Kernel
from dryfit.device.operators import HOST_KEYS, Operator, operator_named

_VIEWS = {"view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"}
_METADATA_ONLY = _VIEWS | {"is_set_to", "_fused_sdp_choice"}
# One kernel serves every backend for these, but it would touch data or pick a kernel for another backend.
_PINNING = ("_pin_memory", "is_pinned")
_SHARED = ("copy_", "convolution", "convolution_backward", *_PINNING)
_VALUE_SIZED = (
    "nonzero",
    "bincount",
    "_unique",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
    "unique_dim_consecutive",
)
_SPECIAL: dict[str, Kernel] = {
    **dict.fromkeys((*_VALUE_SIZED, "repeat_interleave.Tensor"), reading.value_sized),
    **dict.fromkeys(("nonzero.out", "masked_select.out"), reading.into_out),
    **dict.fromkeys(("_assert_async", "_assert_async.msg"), reading.ignore),
    **dict.fromkeys(("empty.memory_format", "empty_strided"), kernels.empty),
    "_local_scalar_dense": reading.item,
    "equal": reading.equal,
    "index.Tensor": reading.index,
    "masked_select": reading.masked_select,
    "copy_": transfers.copy_,
    "is_pinned": transfers.is_pinned,
    "_pin_memory": transfers.pin_memory,
    "resize_": resizing.resize_,
    "_amp_foreach_non_finite_check_and_unscale_": kernels.unscale,
}


@cache
def library(namespace: str) -> torch.library.Library:
    """Kernels last as long as their Library, so each is kept."""
    return torch.library.Library(namespace, "IMPL")


def register(qualified: str, key: str, kernel: Callable[..., Any]) -> None:
    # Library.impl inspects the call stack, which is too slow for thousands of operators.
    library(qualified.partition("::")[0]).m.impl(qualified, key, kernel, False)


def _kernel_for(name: str) -> Kernel:
    base = name.partition(".")[0]
    if base == "set_":
        return resizing.set_
    if base.startswith("_foreach_"):
        return kernels.foreach
    if re.fullmatch("_fused_(adam|adamw|sgd|adagrad)_", base):
        return kernels.fused_update
    return _SPECIAL.get(name, kernels.simulate)


def _bound(qualified: str, kernel: Kernel) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return kernel(operator_named(qualified), args, kwargs)

    return call


def _on_host(qualified: str, simulated: Kernel) -> Kernel:
    original = torch._C._dispatch_get_computed_kernel_for_dispatch_key(qualified, torch._C.DispatchKey.CPU)

    def kernel(op: Operator, args: Any, kwargs: Any) -> Any:
        return host.serve(op, original, simulated, args, kwargs)

    return kernel


def _with_host_kernel(qualified: str) -> Callable[..., Any]:
    original = torch.library.get_kernel(qualified, "CPU")
    return lambda *args, **kwargs: original.call_boxed(HOST_KEYS, *args, **kwargs)


def _cuda_operators() -> set[str]:
    """A CPU build does not know which operators CUDA implements, but its wheel holds the list."""
    text = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text(encoding="utf-8")
    entries = text.split("\n- func: ")[1:]
    has_kernel = re.compile(r"^ +(\w+, )*CUDA(, \w+)*:|^ +structured_delegate:", re.MULTILINE)
    return {entry.partition("(")[0] for entry in entries if has_kernel.search(entry)}


def install_kernels(with_device: bool) -> None:
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    on_cpu = {name.removeprefix("aten::") for name in registered if name.startswith("aten::")} | set(_SHARED)
    if with_device:
        for name in on_cpu | _cuda_operators():
            qualified = f"aten::{name}"
            kernel = _with_host_kernel(qualified) if name in _METADATA_ONLY else _bound(qualified, _kernel_for(name))
            register(qualified, "PrivateUse1", kernel)
        # Factories asked for "cuda" come down to these, so none has to be replaced in Python.
        for name in ("empty.memory_format", "empty_strided", "tril_indices", "triu_indices", "_efficientzerotensor"):
            register(f"aten::{name}", "CUDA", _bound(f"aten::{name}", _kernel_for(name)))
    for name in on_cpu - _METADATA_ONLY:
        qualified, kernel = f"aten::{name}", _kernel_for(name)
        register(qualified, "CPU", _bound(qualified, kernel if name in _PINNING else _on_host(qualified, kernel)))

"""Operators from outside PyTorch: they run their shape function, and without one the user is told what to add."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._library import custom_ops, fake_impl, simple_registry

from dryfit import hooks
from dryfit.device import kernels, values
from dryfit.device.callsite import assume
from dryfit.device.operators import Operator, operator_named, replace, tensors_in
from dryfit.device.plans import missing_shape_function
from dryfit.device.registry import library, register
from dryfit.device.state import sim
from dryfit.errors import SimulationError
from dryfit.patching import Patches

# PyTorch's own operators of these namespaces are written in terms of others, and run as they are.
_BUILT_IN = ("aten", "prim", "prims", "c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "fsdp")
_taken_over: set[str] = set()


def _has_fake(name: str) -> bool:
    definition = custom_ops.OPDEFS.get(name)
    if definition is not None:
        return definition._abstract_fn is not None
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, "Meta")


def _run(name: str, *args: Any, **kwargs: Any) -> Any:
    op = operator_named(name)
    if name in hooks.fake_ops:
        result = _run_shape_function(op, args, kwargs)
    elif _has_fake(name):
        result = kernels.simulate(op, args, kwargs)
    elif not op.overload._schema.returns:
        values.forget(op.written(args, kwargs))
        result = None
    elif body := getattr(custom_ops.OPDEFS.get(name), "_backend_fns", {}).get(None):
        return body(*args, **kwargs)  # Written for any device, so it is made of other operators.
    else:
        raise missing_shape_function(op)
    assume(f"only the results of {name} are counted, not the temporaries of its kernel")
    return result


def _run_shape_function(op: Operator, args: Any, kwargs: Any) -> Any:
    kernels.begin(op)
    given = tensors_in((*args, *kwargs.values()))
    with torch.no_grad():
        result = hooks.fake_ops[op.overload.name()](*args, **kwargs)
    result = replace(result, torch.Tensor, lambda t: torch.empty_like(t, device=sim.kind) if t.is_meta else t)
    new = [tensor for tensor in tensors_in([result]) if not any(tensor is other for other in given)]
    values.forget([tensor for tensor in new if tensor.is_floating_point()] + op.written(args, kwargs))
    return result


def _take_over(name: str) -> None:
    """Put our kernel before any that the operator has for all devices."""
    name = name.removesuffix(".default")
    if name in _taken_over:
        return
    _taken_over.add(name)
    for key in ("CPU",) if sim.kind == "cpu" else ("PrivateUse1", "CUDA"):
        register(name, key, partial(_run, name))


def _take_over_registered() -> None:
    for name in hooks.fake_ops:
        _take_over(name)


def _on_register_fake(original: Callable[..., Any], holder: Any, *args: Any, **kwargs: Any) -> Any:
    handle = original(holder, *args, **kwargs)
    if holder.qualname.partition("::")[0] not in _BUILT_IN:
        _take_over(holder.qualname)
    return handle


def _after_kernel(original: Callable[..., Any], lib: Any, op: Any, *args: Any, **kwargs: Any) -> None:
    """A kernel that is registered after the shape function must not hide it."""
    original(lib, op, *args, **kwargs)
    name = op if isinstance(op, str) else op.name()
    name = name if "::" in name else f"{lib.ns}::{name}"
    if name in _taken_over:
        _taken_over.discard(name)
        _take_over(name)


def _refuse_layout(op: Any, *args: Any, **kwargs: Any) -> None:
    raise SimulationError(
        f"{op} makes a sparse, nested or quantized tensor, and the simulated device has only dense ones. "
        "For an upper bound use dense tensors, such as nn.Embedding(sparse=False) or a padded batch."
    )


def install(patches: Patches) -> None:
    if sim.kind != "cpu":
        library("_").fallback(lambda op, *args, **kwargs: _run(op.name(), *args, **kwargs), "PrivateUse1")
        for key in ("SparsePrivateUse1", "SparseCsrPrivateUse1", "NestedTensorPrivateUse1", "QuantizedPrivateUse1"):
            library("_").fallback(_refuse_layout, key)
    patches.wrap(fake_impl.FakeImplHolder, "register", _on_register_fake)
    patches.wrap(torch.library.Library, "impl", _after_kernel)
    for name, entry in simple_registry.singleton._data.items():
        if entry.fake_impl.kernel is not None and name.partition("::")[0] not in _BUILT_IN:
            _take_over(name)
    hooks.listeners.append(_take_over_registered)
    _take_over_registered()

"""What an operator returns and needs for given argument layouts: worked out once on meta tensors, then remembered."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from dryfit.device.compat.dispatcher import has_kernel
from dryfit.device.compat.operators import Arguments, Keywords, Operator, replace, tensors_in
from dryfit.device.compat.tensors import GeneratorBase, device_index
from dryfit.device.core.callsite import current_site
from dryfit.device.core.layout import Layout, layout_of
from dryfit.device.core.state import sim
from dryfit.device.kernels import work
from dryfit.device.targets import HOST
from dryfit.device.values.content import computing
from dryfit.errors import SimulationError

_META = torch.device("meta")
_Tensor = torch.Tensor
_SAME_DTYPE = {"mm", "bmm", "addmm", "baddbmm", "convolution"}
_SCALARS = {int, float, bool, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
_TRIAL_BYTES = 64 << 20
# CUDA takes these arguments from the host.
_HOST_ARGUMENTS = {"indices", "scalars", "input_lengths", "target_lengths", "values"}
_MOVES_INDICES = {"index", "_index_put_impl_", "_ctc_loss", "_ctc_loss_backward"}


class Given:
    """Stands in a result for the n-th tensor argument."""

    def __init__(self, index: int) -> None:
        self.index = index


class Plan:
    """``result`` is the operator's return value with a Layout for each new tensor. It holds no tensor."""

    def __init__(self, op: Operator, args: Arguments, kwargs: Keywords) -> None:
        given = tensors_in((*args, *kwargs.values()))
        _check_devices(op, args, kwargs, given)
        _check_dtypes(op, given)
        with computing():
            meta_args, meta_kwargs = replace((args, kwargs), _Tensor, _to_meta)
            if any(parameter.name == "device" for parameter in op.parameters):
                meta_kwargs |= {"device": _META, "pin_memory": None}
            if "generator" in meta_kwargs:
                meta_kwargs["generator"] = None
            inputs = tensors_in((*meta_args, *meta_kwargs.values()))
            on_host = all(tensor.is_cpu for tensor in given) and getattr(kwargs.get("device"), "type", "cpu") == "cpu"
            target = HOST if on_host else sim.target
            named = op.named(meta_args, meta_kwargs)
            shapes = target.shapes.get(op.base) if not op.has_out else None
            result = shapes(**named) if shapes else _infer(op, meta_args, meta_kwargs)
            self.scratch = target.scratch_of(op.base, named, result)
            self.work = work.describe(op, meta_args, meta_kwargs, result, self.scratch, on_host)
        positions = {id(tensor): index for index, tensor in enumerate(inputs)} if op.written_parameters else {}
        self.fresh: list[Layout] = []

        def describe(tensor: torch.Tensor) -> Layout | Given:
            if id(tensor) in positions:
                return Given(positions[id(tensor)])
            self.fresh.append(layout_of(tensor))
            return self.fresh[-1]

        self.on_host = on_host
        # None stands for the device that is current at the call.
        named_index = getattr(kwargs.get("device"), "index", None)
        self.device = next((device_index(tensor) for tensor in given if not tensor.is_cpu), named_index)
        self.result = replace(result, _Tensor, describe)
        self.resized = [
            (index, layout_of(after))
            for index, (before, after) in enumerate(zip(given, inputs, strict=True))
            if before.shape != after.shape
        ]
        written = op.written(meta_args, meta_kwargs)
        self.only_floats = all(layout.is_float for layout in self.fresh) and all(
            tensor.is_floating_point() or tensor.is_complex() for tensor in written
        )


_plans: dict[tuple[Any, ...], Plan] = {}


@cache
def _scalars_without_effect(op: Operator) -> set[int | str]:
    """A scratch rule or a shape function may read any argument, as the rule of `addmm` reads `beta`."""
    is_read = any(op.base in target.scratch_rules or op.base in target.shapes for target in (HOST, sim.target))
    return set() if is_read else op.shapeless_scalars


def plan_for(op: Operator, args: Arguments, kwargs: Keywords, tensors: list[torch.Tensor]) -> Plan:
    """The plan of this call. Its tensor arguments are appended to ``tensors``."""
    key: list[Any] = [op, torch.get_default_dtype(), op.pointwise or work.settings(), sim.target.settings(op.base)]
    shapeless = _scalars_without_effect(op)
    for index, item in enumerate(args):
        if isinstance(item, _Tensor):
            tensors.append(item)
            key.append((item.shape, item.stride(), item.dtype, device_index(item)))
        else:
            key.append(_key(item, index in shapeless, tensors))
    for name, item in kwargs.items():
        key += (name, _key(item, name in shapeless, tensors))
    frozen = tuple(key)
    plan = _plans.get(frozen)
    if plan is None:
        plan = _plans[frozen] = Plan(op, args, kwargs)
    return plan


def _infer(op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    try:
        return op.call(args, kwargs)
    except NotImplementedError as error:
        nbytes = sum(tensor.nbytes for tensor in tensors_in((*args, *kwargs.values())))
        has_host_kernel = has_kernel(op.overload.name(), "CPU")
        if op.written_parameters or op.overload.namespace != "aten" or not has_host_kernel or nbytes > _TRIAL_BYTES:
            raise missing_shape_function(op) from error
    # It has no meta kernel, but at this size the host's kernel can tell the shapes.
    real_args, real_kwargs = replace((args, kwargs), _Tensor, lambda tensor: torch.zeros_like(tensor, device="cpu"))
    return replace(op.call(real_args, real_kwargs), _Tensor, _to_meta)


def missing_shape_function(op: Operator) -> SimulationError:
    name = op.overload.name()
    parameters = ", ".join(parameter.name for parameter in op.parameters)
    first = next((parameter.name for parameter in op.parameters if str(parameter.type) == "Tensor"), None)
    example = f"{first}.new_empty({first}.shape)" if first else f'torch.empty(size, device="{sim.target.kind}")'
    return SimulationError(
        f"The operator {name}, called at {current_site().where}, has no shape function, so its memory is unknown.\n"
        f"Its schema is {op.schema}. Add this before the call, with the real shapes of its results:\n\n"
        f"    from dryfit import register_fake_op\n\n"
        f'    @register_fake_op("{name}")\n'
        f"    def {op.base.strip('_')}({parameters}):\n"
        f"        return {example}"
    )


def _key(item: Any, shapeless: bool, tensors: list[torch.Tensor]) -> Any:
    kind = type(item)
    if kind in _SCALARS:
        return kind if shapeless else (kind, item)
    if kind is list and item and type(item[0]) is int and not shapeless:  # Sizes and strides.
        return tuple(item)
    if isinstance(item, _Tensor):
        tensors.append(item)
        return item.shape, item.stride(), item.dtype, device_index(item)
    if isinstance(item, list | tuple):
        return tuple([_key(part, shapeless, tensors) for part in item])
    return kind if shapeless or isinstance(item, GeneratorBase) else (kind, item)


def _to_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _check_devices(op: Operator, args: Arguments, kwargs: Keywords, given: list[torch.Tensor]) -> None:
    if all(tensor.is_cpu for tensor in given):
        return
    misplaced = [tensor for tensor in op.written(args, kwargs) if tensor.is_cpu]
    for name, item in op.named(args, kwargs).items():
        if name in _HOST_ARGUMENTS and (op.base in _MOVES_INDICES or op.foreach):
            continue
        misplaced += [tensor for tensor in tensors_in([item]) if tensor.is_cpu and tensor.dim() > 0]
    on_devices = [tensor for tensor in given if not tensor.is_cpu]
    if misplaced or len(set(map(device_index, on_devices))) > 1:
        raise mixed_devices([*on_devices, *misplaced])


def _check_dtypes(op: Operator, given: list[torch.Tensor]) -> None:
    """Meta kernels let these through, and a script that mixes precisions would fail only on the cluster."""
    dtypes = [tensor.dtype for tensor in given]
    if op.base in _SAME_DTYPE and op.is_default_overload and len(set(dtypes)) > 1:
        raise RuntimeError(f"{op.base} expected its tensors to have the same dtype, but got {dtypes}")


def mixed_devices(tensors: Sequence[torch.Tensor]) -> RuntimeError:
    first, second, *_ = dict.fromkeys(str(tensor.device) for tensor in tensors)
    return RuntimeError(
        f"Expected all tensors to be on the same device, but found at least two devices, {first} and {second}!"
    )

"""Convolutions: the layout that ATen's Convolution.cpp gives their results, its copies, and cuDNN's workspace.

cuDNN is closed and picks its algorithm at run time, so the workspace is a rule with a declared range. Its Tensor Core
kernels work on channels-last data, with channels in multiples of 16 bytes. It converts other data in the workspace.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from dryfit.device.compat.layouts import suggested_memory_format
from dryfit.device.core.scratch import RELEASE, RESULTS, Copy, Named, Scratch
from dryfit.device.core.state import sim
from dryfit.device.targets.cuda.temporaries import rule

aten = torch.ops.aten
_ALIGNMENT_BYTES = 16
_ESTIMATED = "cuDNN's convolution workspace is estimated; it depends on the algorithm that cuDNN picks"
_BENCHMARKED = (
    f"{_ESTIMATED}. With cudnn.benchmark it first tries them all in whatever memory is free, which raises the first "
    "step's peak but cannot make it fail"
)


def _memory_format(input: torch.Tensor, weight: torch.Tensor) -> torch.memory_format:
    """Channels-last, if either operand is."""
    if torch.backends.cudnn.enabled and input.dtype != torch.float64:
        for tensor in (input, weight):
            if (suggested := suggested_memory_format(tensor)) != torch.contiguous_format:
                return suggested
    return torch.contiguous_format


def _in_format(tensor: torch.Tensor, memory_format: torch.memory_format) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device, memory_format=memory_format)


def _forward(**named: Any) -> torch.Tensor:
    return _in_format(aten.convolution.default(*named.values()), _memory_format(named["input"], named["weight"]))


def _backward(
    input: torch.Tensor, weight: torch.Tensor, bias_sizes: list[int] | None, output_mask: list[bool], **named: Any
) -> tuple[torch.Tensor | None, ...]:
    memory_format = _memory_format(input, weight)
    gradients = (_in_format(input, memory_format), _in_format(weight, memory_format))
    bias = input.new_empty(named["grad_output"].shape[1])
    return tuple(tensor if wanted else None for tensor, wanted in zip((*gradients, bias), output_mask, strict=True))


def _copies(memory_format: torch.memory_format, *tensors: torch.Tensor) -> list[int]:
    return [Copy(tensor.nbytes) for tensor in tensors if not tensor.is_contiguous(memory_format=memory_format)]


def _is_depthwise(named: Named) -> bool:
    return not named["transposed"] and 1 < named["groups"] == named["input"].shape[1]


def _uses_cudnn(named: Named) -> bool:
    """ATen has a depthwise kernel of its own for channels-first data, which takes no workspace."""
    input, weight = named["input"], named["weight"]
    is_channels_first = _memory_format(input, weight) == torch.contiguous_format
    return not (_is_depthwise(named) and is_channels_first and input.dtype != torch.float16)


def _uses_tensor_cores(dtype: torch.dtype) -> bool:
    if dtype == torch.float32:
        return sim.spec.capability >= (8, 0) and torch.backends.cudnn.conv.fp32_precision == "tf32"
    return dtype.itemsize == 2


def _padded_bytes(tensor: torch.Tensor) -> int:
    channels, multiple = tensor.shape[1], _ALIGNMENT_BYTES // tensor.element_size()
    return tensor.nbytes // max(channels, 1) * math.ceil(channels / multiple) * multiple


def _workspace(named: Named, output: torch.Tensor) -> int:
    input, weight = named["input"], named["weight"]
    if not _uses_tensor_cores(input.dtype):
        return 0
    operands = (input, output) if named["groups"] > 1 else (input, weight, output)
    if _memory_format(input, weight) != torch.contiguous_format:
        return sum(_padded_bytes(tensor) for tensor in operands if _padded_bytes(tensor) > tensor.nbytes)
    # A 1 x 1 convolution without stride is a matrix product as the data lie.
    is_product = math.prod(weight.shape[2:]) == 1 and input.shape[2:] == output.shape[2:]
    return 0 if is_product else sum(map(_padded_bytes, operands))


def _scratch(named: Named, output: torch.Tensor, before: list[int]) -> Scratch:
    input, weight = named["input"], named["weight"]
    if not _uses_cudnn(named):
        return Scratch([*before, RESULTS])
    if not torch.backends.cudnn.enabled:  # ATen unfolds one sample at a time, and multiplies.
        positions = math.prod((input if named["transposed"] else output).shape[2:])
        columns = math.prod(weight.shape[1:]) * positions * input.element_size()
        return Scratch([*before, RESULTS, columns], library="cublas")
    workspace = _workspace(named, output)
    if not _is_depthwise(named):  # cuDNN has depthwise kernels for either layout.
        workspace = Copy(workspace)
    return Scratch(
        [*before, RESULTS, *([workspace, RELEASE] if workspace else [])],
        unmodelled=_BENCHMARKED if torch.backends.cudnn.benchmark else _ESTIMATED,
        # From no workspace at all to one more copy of each operand.
        doubt=max(workspace, input.nbytes + weight.nbytes + output.nbytes),
    )


@rule("convolution")
def _forward_scratch(named: Named, result: torch.Tensor) -> Scratch:
    input, weight = named["input"], named["weight"]
    return _scratch(named, result, _copies(_memory_format(input, weight), input, weight))


@rule("convolution_backward")
def _backward_scratch(named: Named, result: Any) -> Scratch:
    input, weight, gradient = named["input"], named["weight"], named["grad_output"]
    return _scratch(named, gradient, _copies(_memory_format(input, weight), input, weight, gradient))


SHAPES: dict[str, Callable[..., Any]] = {"convolution": _forward, "convolution_backward": _backward}

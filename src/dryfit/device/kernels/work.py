"""The work of an ATen operator, as the kernels that it launches. dryfit.timing turns each into a time."""

import math
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from dryfit.device.compat.operators import Arguments, Keywords, Operator, tensors_in
from dryfit.device.compat.precision import uses_tf32
from dryfit.device.core.scratch import Copy, Scratch
from dryfit.device.core.state import sim
from dryfit.device.kernels.traffic import HALVES, moved_bytes, with_access
from dryfit.trace import Kernel

# The positions of each product's two factors.
_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "_scaled_mm", "_scaled_mm_v2", "_int_mm"), (0, 1)),
    **dict.fromkeys(("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"), (0, 1)),
    **dict.fromkeys(("addmm", "addmm_", "_addmm_activation", "baddbmm", "baddbmm_", "addbmm"), (1, 2)),
}
_ATTENTION_KERNELS = ("cudnn", "efficient", "flash")
# cuBLAS has a kernel for each width of load. With odd rows of 16-bit numbers, it loads one element at a time.
_ALIGNMENTS = {2: "unaligned", 4: "+align4", 8: "+align4", 16: "+align16", 32: ""}
_CHANNEL_MULTIPLE = 8  # to which cuDNN pads 16-bit channels


def settings() -> tuple[Any, ...]:
    """The switches that `describe` reads. A plan is reused only under the same ones."""
    return uses_tf32("matmul"), uses_tf32("conv")


def describe(
    op: Operator, args: Arguments, kwargs: Keywords, result: Any, scratch: Scratch | None, on_host: bool
) -> tuple[Kernel, ...]:
    """The arguments and the result are meta tensors."""
    given, named = tensors_in((*args, *kwargs.values())), op.named(args, kwargs)
    fresh = [tensor for tensor in tensors_in([result]) if not any(tensor is other for other in given)]
    written = op.written(args, kwargs)
    dtype = str(given[0].dtype).removeprefix("torch.") if given else ""
    kernel = Kernel(op.name, nbytes=moved_bytes(op, named, given, fresh, written), dtype=dtype)
    before, after = _inner_copies(kernel, scratch, given), []
    if op.base in _PRODUCTS:
        left, right = (args[position] for position in _PRODUCTS[op.base])
        kernel = _product(kernel, left, right, [*fresh, *written][0])
    elif "attention" in op.base and "query" in named:
        kernel = _attention(kernel, op.base, named)
    elif "convolution" in op.base and op.overload.overloadpacket in flop_registry and not op.has_out:
        flops = flop_registry[op.overload.overloadpacket](*args, **kwargs, out_val=result)
        kernel, after = _convolution(kernel, flops, named), _bias_of_convolution(kernel, named, fresh)
    elif fresh or written:
        kernel = with_access(kernel, op, named, given, [*fresh, *written][0])
    return tuple(each._replace(kind=_kind(each.kind, on_host)) for each in (*before, kernel, *after))


def describe_list_update(op: Operator, nbytes: int, tensors: int, on_host: bool) -> tuple[Kernel, ...]:
    """A `_foreach_` operator or a fused optimizer, which moves `nbytes` for lists of that many tensors."""
    return (Kernel(op.name, _kind("memory", on_host), nbytes=nbytes, dims=(tensors,), variant="list"),)


def _kind(kind: str, on_host: bool) -> str:
    return "host" if on_host and not sim.target.is_host else kind


def _inner_copies(kernel: Kernel, scratch: Scratch | None, given: list[torch.Tensor]) -> list[Kernel]:
    """Of the operands that it cannot use as they lie."""
    nbytes = sum(step for step in scratch.steps if isinstance(step, Copy)) if scratch else 0
    if not nbytes:
        return []
    copies = kernel._replace(name=f"{kernel.name} (copies)", nbytes=2 * nbytes)
    if "convolution" in kernel.name:  # cuDNN transposes in tiles, at the memory's rate.
        return [copies]
    return [copies._replace(variant="strided", dims=(nbytes // given[0].element_size(),))]


def _product(kernel: Kernel, left: torch.Tensor, right: torch.Tensor, output: torch.Tensor) -> Kernel:
    (m, k), n = left.shape[-2:], right.shape[-1]
    flops = 2 * m * k * n * (left.shape[0] if left.dim() == right.dim() == 3 else 1)
    batch = next((tensor.shape[0] for tensor in (left, right, output) if tensor.dim() == 3), 1)
    # A grouped product divides among its groups the dimension that has no batch.
    if left.dim() != right.dim():
        m, n = (math.ceil(m / max(batch, 1)), n) if left.dim() == 2 else (m, math.ceil(n / max(batch, 1)))
    elif left.dim() == 2:
        k = math.ceil(k / max(batch, 1))
    variant = "tf32" if left.dtype == torch.float32 and uses_tf32("matmul") else ""
    if variant or left.dtype in HALVES:
        variant += _ALIGNMENTS[min(map(_row_alignment, (left, right, output)))]
    dtype = str(left.dtype).removeprefix("torch.")
    return kernel._replace(kind="matmul", flops=flops, dtype=dtype, dims=(batch, m, n, k), variant=variant)


def _row_alignment(matrix: torch.Tensor) -> int:
    """The power of two, up to a sector's bytes, at a multiple of which each row starts."""
    stride = max(matrix.stride()[-2:]) if min(matrix.shape[-2:]) > 1 else 0
    return math.gcd(stride * matrix.element_size(), max(_ALIGNMENTS))


def _attention(kernel: Kernel, name: str, named: Keywords) -> Kernel:
    query, key, value = named["query"], named["key"], named["value"]
    # The kernels under scaled_dot_product_attention take the sequence before the heads.
    axis = -2 if name.startswith("_scaled_dot_product") else -3
    if query.dim() < 3 or not query.numel():
        return kernel
    queries, keys = query.shape[axis], key.shape[axis]
    heads = query.numel() // (queries * query.shape[-1])
    if query.dim() == 3 and named.get("max_k"):  # packed sequences, none longer than this
        keys = named["max_k"]
    causal = named.get("is_causal") or named.get("custom_mask_type")
    pairs = queries * keys - (min(queries, keys) ** 2 // 2 if causal and query.dim() == 4 else 0)
    pairs //= 2 if causal and query.dim() == 3 else 1
    size = (query.shape[-1] + value.shape[-1]) // 2
    # Forward makes two products for each pair of a query and a key. Backward makes five: it recomputes the scores.
    flops = 2 * (5 if "backward" in name else 2) * heads * pairs * size
    variant = next((word for word in _ATTENTION_KERNELS if word in name), "flash")
    variant += "+dropout" if named.get("dropout_p") else ""
    dtype = str(query.dtype).removeprefix("torch.")
    return kernel._replace(
        kind="attention", flops=flops, dtype=dtype, dims=(heads, queries, keys, size), variant=variant
    )


def _convolution(kernel: Kernel, flops: int, named: Keywords) -> Kernel:
    """cuDNN runs it as a product of the input's patches and the filters."""
    weight, groups = named["weight"], named.get("groups") or 1
    filters, patch = max(weight.shape[0] // groups, 1), math.prod(weight.shape[1:])
    dims = (groups, flops // max(2 * groups * filters * patch, 1), filters, patch)
    variant = "tf32" if weight.dtype == torch.float32 and uses_tf32("conv") else ""
    if weight.dtype in HALVES and groups == 1 and weight.shape[1] < _CHANNEL_MULTIPLE and not named.get("transposed"):
        # An image's few channels have no fast kernel. The padding is not the model's arithmetic, so `dims` has it.
        variant, dims = "unaligned", (*dims[:3], patch // max(weight.shape[1], 1) * _CHANNEL_MULTIPLE)
    # A depthwise convolution has too little to multiply for tiles to matter.
    return kernel._replace(kind="convolution", flops=flops, dims=dims if filters > 1 else (), variant=variant)


def _bias_of_convolution(kernel: Kernel, named: Keywords, fresh: list[torch.Tensor]) -> list[Kernel]:
    """cuDNN leaves it to ATen, which adds it or sums its gradient in a kernel of its own."""
    kernel = kernel._replace(name=f"{kernel.name} (bias)")
    if named.get("bias") is not None:
        return [kernel._replace(nbytes=2 * fresh[0].nbytes, variant="strided", dims=(fresh[0].numel(),))]
    return [kernel._replace(nbytes=named["grad_output"].nbytes)] if named.get("output_mask", [False])[-1] else []

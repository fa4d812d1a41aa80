"""What an ATen operator moves through the device's memory, and the way in which its kernel walks it."""

from collections.abc import Iterable

import torch

from dryfit.device.compat.operators import Keywords, Operator
from dryfit.device.core.layout import span
from dryfit.trace import Kernel

Tensors = list[torch.Tensor]
HALVES = (torch.float16, torch.bfloat16)

# These read of their first argument only what they return.
_GATHERS = {"embedding", "index", "index_select", "gather", "take", "masked_select", "_unsafe_index"}
# These touch of their first argument only as much as they are given.
_SCATTERS = {"_index_put_impl_", "index_put_", "index_add_", "index_copy_", "scatter_", "scatter_add_"}
_ROW_WISE = ("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data", "native_layer_norm")
_COPIES = ("copy_", "_to_copy", "clone")
# A softmax keeps a row in shared memory if it fits. Else it reads it for the maximum, the sum and the result.
_SHARED_MEMORY_BYTES = 48 << 10
# A layer norm reads a row twice. The cache holds the rows that are under way if they are shorter than this.
_CACHED_ROW_BYTES = 16 << 10
_SECTOR_BYTES, _WARP = 32, 32


def touched_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """An expanded tensor is read only once."""
    return sum(min(tensor.numel(), span(tensor.shape, tensor.stride())) * tensor.element_size() for tensor in tensors)


def moved_bytes(op: Operator, named: Keywords, given: Tensors, fresh: Tensors, written: Tensors) -> int:
    if op.base in _GATHERS:
        return touched_bytes(given[1:]) + 2 * touched_bytes(fresh or written)
    if op.base in _SCATTERS:
        return 3 * touched_bytes(given[1:])
    if op.base.startswith("nll_loss"):  # one element of each row
        return touched_bytes([*fresh, *(tensor for tensor in given if tensor.dim() < 2)])
    again: Tensors = [] if op.overwrites else written
    if op.base in _ROW_WISE:
        again = given[:1] * (_reads(op, named, given[0]) - 1)
        if op.base == "_softmax_backward_data":  # It starts with the product of the gradient and the output.
            again += [*given[:2], given[0]]
    elif op.base.endswith("_norm_backward"):  # one pass for the input's gradient, another for the weight's
        again = given[:2]
    elif op.base == "native_group_norm" or ("batch_norm" in op.base and named.get("training")):
        again = given[:1]  # one for the statistics, another for the result
    return touched_bytes([*given, *fresh, *again])


def with_access(kernel: Kernel, op: Operator, named: Keywords, given: Tensors, output: torch.Tensor) -> Kernel:
    """The kernel with its `variant` and `dims`, if it does more than stream its tensors."""
    if op.base == "index_select" and given[0].dim() == 2 and named["dim"] == 0 and given[0].is_floating_point():
        return kernel._replace(variant="lookup", dims=(named["index"].numel(),))  # what an embedding comes down to
    if op.base in _ROW_WISE and "backward" not in op.base:
        width = _width(op, named)
        return kernel._replace(
            variant="rows", dims=(output.numel() // max(width, 1), width, _reads(op, named, given[0]))
        )
    if op.base in ("native_group_norm", "native_group_norm_backward"):
        return kernel._replace(variant="strided", dims=(given[0].numel(),))
    if op.base == "cat":
        is_strided = not all(_is_laid_out_like(part, output) for part in given)
    else:
        is_strided = (op.pointwise or op.base in _COPIES) and not _is_vectorized(op, given, output)
    if not is_strided:
        return kernel
    across = sum(tensor.numel() for tensor in given if _is_read_across(tensor, output))
    return kernel._replace(variant="strided", dims=(output.numel(), across) if across else (output.numel(),))


def _width(op: Operator, named: Keywords) -> int:
    """Of the rows that a softmax or a layer norm reduces."""
    if op.base == "native_layer_norm":
        return torch.Size(named["normalized_shape"]).numel()
    rows = named["output" if "backward" in op.base else "self"]
    return rows.shape[named["dim"]] if rows.dim() else 1


def _reads(op: Operator, named: Keywords, rows: torch.Tensor) -> int:
    """How often each row comes from the device's memory."""
    nbytes = _width(op, named) * rows.element_size()
    if op.base == "native_layer_norm":
        return 1 if nbytes < _CACHED_ROW_BYTES else 2
    return 1 if nbytes <= _SHARED_MEMORY_BYTES else 2 if "backward" in op.base else 3


def _order(tensor: torch.Tensor, like: torch.Tensor) -> list[int]:
    """The tensor's dimensions that have a length, from the one along which neighbours in `like`'s memory lie."""
    return sorted((dim for dim in range(tensor.dim()) if tensor.shape[dim] > 1), key=like.stride)


def _is_laid_out_like(part: torch.Tensor, whole: torch.Tensor) -> bool:
    return span(part.shape, part.stride()) == part.numel() and _order(part, part) == _order(part, whole)


def _is_read_across(tensor: torch.Tensor, output: torch.Tensor) -> bool:
    """Threads follow the output's memory. In a transposed operand, each thread of a warp then loads its own sector."""
    fastest = _order(output, output)[:1] if tensor.dim() == output.dim() else []
    return any(
        tensor.shape[dim] >= _WARP and tensor.stride(dim) * tensor.element_size() >= _SECTOR_BYTES for dim in fastest
    )


def _is_vectorized(op: Operator, given: Tensors, output: torch.Tensor) -> bool:
    """Wide loads need operands that are dense, laid out alike and of one dtype. Else each element is located alone."""
    operands = [tensor for tensor in given if tensor.dim()]
    strides = [[step for size, step in zip(t.shape, t.stride(), strict=True) if size > 1] for t in (output, *operands)]
    alike = all(each == strides[0] for each in strides) and all(tensor.numel() == output.numel() for tensor in operands)
    dtypes = {tensor.dtype for tensor in (output, *operands)} - {torch.bool}
    # Narrowing float32 has a kernel of its own.
    narrows = not op.pointwise and output.dtype in HALVES and dtypes - {output.dtype} == {torch.float32}
    return alike and span(output.shape, output.stride()) <= output.numel() and (len(dtypes) <= 1 or narrows)

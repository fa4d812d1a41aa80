from mindspore import ops
from mindspore.ops.auto_generate import matmul_ext as matmul
from mindspore.ops.function.math_func import gather_ext as gather
from mindspore.ops.function.math_func import pow
from mindspore.ops.functional import flip, neg
from mindspore.ops.functional_overload import max, where


def sum(input, dim=None, keepdim=False, *, dtype=None):
    """Adds up.

    Args:
        input (Tensor): What to add up.
        dim (int, optional): The dim to add
            along.

    Raises:
        TypeError: If `input` is not a Tensor.
    """
    return ops.auto_generate.sum_ext(input, dim, keepdim, dtype)


__all__ = ["matmul", "promised_but_absent"]

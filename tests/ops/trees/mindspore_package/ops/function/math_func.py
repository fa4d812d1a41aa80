from mindspore.ops import auto_generate as P
from mindspore.ops.auto_generate import Pow, Shape, gather_d_op, pow_tensor_scalar_op, reverse_v2_impl

from ..primitive import _get_cache_prim

shape_ = Shape()


def gather_ext(input, dim, index):
    shape_(input)
    return gather_d_op(input, dim, index)


def pow(input, exponent):
    if isinstance(exponent, float):
        return pow_tensor_scalar_op(input, exponent)
    return _get_cache_prim(Pow)()(input, exponent)


def flip(input, dims):
    gather_d_op = dims
    return reverse_v2_impl(input, gather_d_op)


def negative(input):
    return P.Neg()(input)

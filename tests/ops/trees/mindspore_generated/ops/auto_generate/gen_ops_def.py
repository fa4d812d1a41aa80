from .gen_ops_prim import *
from .pyboost_inner_prim import *


def matmul_ext(input, other):
    return matmul_ext_op(input, other)


def sum_ext(input, dim=None, keepdim=False, dtype=None):
    return sum_ext_op(input, dim, keepdim, dtype)


def dense(input, weight, bias=None):
    return dense_op(input, weight, bias)


def silu(input):
    return silu_op(input)

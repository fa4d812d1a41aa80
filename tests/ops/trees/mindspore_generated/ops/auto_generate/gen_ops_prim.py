from mindspore.ops.primitive import Primitive


class MatMulExt(Primitive):
    def __call__(self, input, other): ...


matmul_ext_op = MatMulExt()


class SumExt(Primitive):
    def __call__(self, input, dim=None, keepdim=False, dtype=None): ...


sum_ext_op = SumExt()


class Dense(Primitive):
    def __call__(self, input, weight, bias=None): ...


dense_op = Dense()


class SiLU(Primitive):
    def __call__(self, input): ...


silu_op = SiLU()


class GatherD(Primitive):
    def __call__(self, x, dim, index): ...


gather_d_op = GatherD()


class Pow(Primitive):
    def __call__(self, input, exponent): ...


pow_op = Pow()


class PowTensorScalar(Primitive):
    def __call__(self, input, exponent): ...


pow_tensor_scalar_op = PowTensorScalar()


class Neg(Primitive):
    def __call__(self, input): ...


neg_op = Neg()


class Shape(Primitive):
    def __call__(self, input): ...


shape_op = Shape()


class ReverseV2(Primitive):
    def __init__(self, axis): ...

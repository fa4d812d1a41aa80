from mindspore.ops.function.math_func import *

neg = flip
neg = negative

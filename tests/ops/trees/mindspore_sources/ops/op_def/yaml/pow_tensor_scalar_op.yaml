# pow_tensor_scalar
pow_tensor_scalar:
  args:
    input: {dtype: tensor}
    exponent: {dtype: number}
  returns:
    output: {dtype: tensor}

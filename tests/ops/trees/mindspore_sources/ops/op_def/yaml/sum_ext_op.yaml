# sum_ext
sum_ext:
  args:
    input: {dtype: tensor}
    dim: {dtype: int, default: None}
    keepdim: {dtype: bool, default: False}
    dtype: {dtype: TypeId, default: None}
  returns:
    output: {dtype: tensor}

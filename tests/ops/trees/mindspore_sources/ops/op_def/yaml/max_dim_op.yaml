# max_dim
max_dim:
  args:
    input: {dtype: tensor}
    dim: {dtype: int}
    keepdim: {dtype: bool, default: False}
  returns:
    output: {dtype: tensor}

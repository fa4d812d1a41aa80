# dense
dense:
  args:
    input: {dtype: tensor}
    weight: {dtype: tensor}
    bias: {dtype: tensor, default: None}
  returns:
    output: {dtype: tensor}

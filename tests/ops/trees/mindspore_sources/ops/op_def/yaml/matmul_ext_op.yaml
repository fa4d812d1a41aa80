# matmul_ext
matmul_ext:
  args:
    input: {dtype: tensor}
    other: {dtype: tensor}
  returns:
    output: {dtype: tensor}
  class: {name: MatMulExt}

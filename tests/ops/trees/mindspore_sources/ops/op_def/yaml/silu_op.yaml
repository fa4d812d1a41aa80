# silu
silu:
  args:
    input: {dtype: tensor}
  returns:
    output: {dtype: tensor}
  class: {name: SiLU}

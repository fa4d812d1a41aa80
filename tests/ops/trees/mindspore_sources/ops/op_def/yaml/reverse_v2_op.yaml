# reverse_v2
reverse_v2:
  args:
    input: {dtype: tensor}
    axis: {dtype: 'tuple[int]', prim_init: True}
  returns:
    output: {dtype: tensor}

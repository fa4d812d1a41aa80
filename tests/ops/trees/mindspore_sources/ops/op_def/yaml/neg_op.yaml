# neg
neg:
  args:
    input: {dtype: tensor}
  returns:
    output: {dtype: tensor}

# max
max:
  args:
    input: {dtype: tensor}
  returns:
    output: {dtype: tensor}

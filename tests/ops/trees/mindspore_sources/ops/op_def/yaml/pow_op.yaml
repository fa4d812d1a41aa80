# pow
pow:
  args:
    input: {dtype: tensor}
    exponent: {dtype: tensor}
  returns:
    output: {dtype: tensor}

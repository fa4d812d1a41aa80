# select
select:
  args:
    condition: {dtype: tensor}
    input: {dtype: tensor}
    other: {dtype: tensor}
  returns:
    output: {dtype: tensor}

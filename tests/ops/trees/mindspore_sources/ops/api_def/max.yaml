max:
  - {op_yaml: max_op.yaml, interface: "tensor, function"}
  - {op_yaml: max_dim_op.yaml, interface: function}
  - {op_yaml: neg_op.yaml, interface: tensor}

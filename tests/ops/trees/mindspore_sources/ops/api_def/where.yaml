where: {op_yaml: select_op.yaml, interface: function}

relu:
  distributed_op_class: ElementWiseDistributedOp
  distributed_op_file: parallel_elementwise

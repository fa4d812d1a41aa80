__default__:
  distributed_op_class: ElementWiseDistributedOp
  distributed_op_file: parallel_elementwise

relu:
  dist_op_name: _relu
Silu:
  dist_op_name: _silu
add:
  distributed_op_class: AddDistributedOp
  infer_layout_suffix: WithShape
clamp:
  distributed_op_class: CarelessDistributedOp
SumExt:
  distributed_op_class: CarelessDistributedOp
npu_only:
  dist_op_name: _npu_only

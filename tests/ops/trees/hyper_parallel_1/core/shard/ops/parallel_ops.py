from .._registry import INSTANCES


class DistributedOp:
    def __init__(self, op_name):
        self.op_name = op_name
        INSTANCES[op_name] = self

    def get_expand_impl(self, func, output_layout, layouts, extra_args):
        return None

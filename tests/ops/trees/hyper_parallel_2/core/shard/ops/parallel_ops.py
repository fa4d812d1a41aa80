from .._registry import INSTANCES


class DistributedOp:
    def __init__(self, op_name):
        self.op_name = op_name
        INSTANCES[op_name] = self

    def preprocess(self, args, kwargs):
        return None

    def get_expand_impl(self, func, infer_result, cache_values):
        return None

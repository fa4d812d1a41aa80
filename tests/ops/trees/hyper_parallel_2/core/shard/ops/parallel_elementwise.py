from .parallel_ops import DistributedOp


class ElementWiseDistributedOp(DistributedOp):
    def preprocess(self, args, kwargs):
        return (args[0].to_local(), *args[1:]), kwargs, [args[0].layout]

    def infer_layout(self, cache_values):
        if any(cache_values[0].partial):
            raise ValueError("the input must not be Partial")
        return (cache_values[0],), None

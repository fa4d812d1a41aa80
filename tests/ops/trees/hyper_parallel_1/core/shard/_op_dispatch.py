from ..dtensor import DTensor
from ._registry import INSTANCES, load_entries, local, wrap


class OpDispatcher:
    """Its real counterpart also reads HYPER_PARALLEL_OPS_YAML_DIR and HYPER_PARALLEL_OPS_PYTHON_PATH."""

    def __init__(self):
        self.layout_infer_ops = load_entries()
        self.whitelist = ["chunk", "__get__"]

    def dispatch(self, func, args, kwargs):
        if func.__name__ in self.whitelist:
            return func(*local(args), **kwargs)
        suffix = self.layout_infer_ops[func.__name__].get("infer_layout_suffix")
        values = [*args, *kwargs.values()]
        if suffix == "WithTupleExpand":
            values = [item for value in args for item in (value if isinstance(value, list | tuple) else [value])]
        layouts = [getattr(value, "layout", None) for value in values]
        extra_args = [value for value in values if value is not None and not isinstance(value, DTensor)]
        if suffix == "WithShape":
            extra_args.append([getattr(value, "shape", None) for value in values])
        op = INSTANCES[func.__name__]
        output = op.infer_layout(layouts, extra_args)
        run = op.get_expand_impl(func, output, layouts, extra_args) or func
        return wrap(run(*local(args), **{name: local(value) for name, value in kwargs.items()}), output)


_OP_DISPATCHER = OpDispatcher()

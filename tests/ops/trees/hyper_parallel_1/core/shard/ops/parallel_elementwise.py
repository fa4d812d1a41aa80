from .parallel_ops import DistributedOp


class ElementWiseDistributedOp(DistributedOp):
    def infer_layout(self, layouts, extra_args):
        layouts = list(filter(None, layouts))
        if any(any(layout.partial) or layout.placements != layouts[0].placements for layout in layouts):
            raise ValueError("the layouts must be equal, and not Partial")
        return layouts[0]


class ExpandingDistributedOp(ElementWiseDistributedOp):
    def get_expand_impl(self, func, output_layout, layouts, extra_args):
        return func


class AddDistributedOp(ExpandingDistributedOp):
    pass


class CarelessDistributedOp(DistributedOp):
    """Wrong on purpose: it keeps a Partial through any function."""

    def infer_layout(self, layouts, extra_args):
        return layouts[0]

from mindspore._c_expression import _max_instance, _where_instance


def max(*args, **kwargs):
    """
    max(input) -> Tensor

    .. function:: max(input, dim, keepdim=False) -> tuple(Tensor)
    """
    return _max_instance(*args, **kwargs)


def where(*args, **kwargs):
    """
    where(condition, input, other) -> Tensor
    """
    return _where_instance(*args, **kwargs)

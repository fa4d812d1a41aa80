"""Gives a call other sizes while equal sizes stay equal."""

from dataclasses import replace
from itertools import combinations_with_replacement, count
from typing import Any

from dryfit.errors import InputError, first_line
from dryfit.ops.calls import TensorSpec
from dryfit.ops.pytorch.operation import Operation, needs_data, outputs_of
from dryfit.ops.results import Output
from dryfit.ops.signatures import is_dim

_MOST_INPUT_ELEMENTS = 40_000
_MOST_OUTPUT_ELEMENTS = 200_000
_MOST_SCALED_ELEMENTS = 1_000_000
_KEPT_SIZE = 8


def resized(operation: Operation, sizes: dict[int, int], integers: bool = True) -> Operation:
    """With ``integers``, arguments that equal an old size change with it."""

    def change(name: Any, leaf: Any) -> Any:
        if isinstance(leaf, TensorSpec):
            shape = tuple(sizes.get(size, size) for size in leaf.shape)
            values = leaf.values if shape == leaf.shape else None
            return replace(leaf, shape=shape, below=leaf.below and sizes.get(leaf.below, leaf.below), values=values)
        return sizes.get(leaf, leaf) if integers and type(leaf) is int and not is_dim(name) else leaf

    changes = {path: change(operation.named_path(path)[0], leaf) for path, leaf in operation.call.leaves()}
    return operation.with_call(operation.call.with_leaves(changes))


def sizes_in(operation: Operation) -> set[int]:
    return {size for spec in operation.tensors for size in spec.shape}


def shapes_without_data(operation: Operation) -> tuple[Output, ...] | Exception:
    try:
        return outputs_of(operation.run_without_data())
    except Exception as error:
        return error


def is_small(operation: Operation, factor: int = 1) -> bool:
    if sum(spec.numel for spec in operation.tensors) > _MOST_INPUT_ELEMENTS * factor:
        return False
    outputs = shapes_without_data(operation)
    if isinstance(outputs, Exception):  # The result's size depends on the data, or the call is wrong.
        return max(_numbers(operation), default=0) <= _MOST_INPUT_ELEMENTS
    return sum(TensorSpec("", output.shape).numel for output in outputs) <= _MOST_OUTPUT_ELEMENTS * factor


def scaled_down(operation: Operation) -> Operation:
    """The call itself if it is small, else one that runs in its place. Raises InputError if there is none."""
    if is_small(operation):
        return operation
    whole = shapes_without_data(operation)
    for sizes in _smaller_sizes(_numbers(operation)):
        small = resized(operation, sizes)
        outputs = shapes_without_data(small)
        if isinstance(whole, Exception) or isinstance(outputs, Exception):
            alike = isinstance(whole, Exception) and isinstance(outputs, Exception)
        else:
            alike = [len(output.shape) for output in whole] == [len(output.shape) for output in outputs]
        if alike and is_small(small, _MOST_SCALED_ELEMENTS // _MOST_INPUT_ELEMENTS):
            return small
    if isinstance(whole, Exception) and not needs_data(whole):
        raise InputError(f"{operation.call} is not a valid call: {first_line(whole)}")
    raise InputError(
        f"{operation.call} is too large to run, and cannot be scaled down without changing what it does. "
        f"Give the same call with at most {_MOST_INPUT_ELEMENTS:,} elements: rules seldom depend on the sizes."
    )


def _numbers(operation: Operation) -> set[int]:
    integers = {leaf for _, leaf in operation.call.leaves() if type(leaf) is int}
    return sizes_in(operation) | integers | {spec.below for spec in operation.tensors if spec.below}


def _smaller_sizes(numbers: set[int]) -> list[dict[int, int]]:
    """Multiples of 6 in the old order; then the same but keeping products, as a reshape needs."""
    large = sorted(number for number in numbers if number > _KEPT_SIZE)
    unused = (size for size in count(6, 6) if size not in numbers - set(large))
    ordered = {number: min(number, size) for number, size in zip(large, unused, strict=False)}
    products = dict(ordered)
    for number in large:
        for left, right in combinations_with_replacement(sorted(n for n in numbers if 1 < n < number), 2):
            if left * right == number:
                products[number] = products.get(left, left) * products.get(right, right)
    return [ordered, products]

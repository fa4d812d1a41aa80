"""Memory that a kernel takes for itself, which no tensor of the program explains."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

Named = dict[str, Any]


# The steps of a Scratch that are not sizes.
RESULTS = -1  # The kernel's results are allocated. Without this step they come first.
RELEASE = -2  # The newest buffer that is still held is freed.


class Copy(int):
    """The size of a buffer that is filled with an operand in another layout, which takes time too."""


@dataclass
class Scratch:
    """`steps` are the sizes of buffers, in the order of taking. What is still held goes when the kernel returns."""

    steps: list[int] = field(default_factory=list)
    library: str = ""  # "cublas" or "cublaslt" if the kernel needs that library's lasting workspace
    unmodelled: str = ""  # listed under assumptions
    doubt: int = 0  # the bytes by which `unmodelled` may change the need


Rule = Callable[[Named, Any], Scratch]


class Rules:
    """Scratch formulas by operator name. Each gets the arguments by name and the result, as meta tensors."""

    def __init__(self) -> None:
        self._rules: dict[str, Rule] = {}

    def __call__(self, *names: str) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            self._rules |= dict.fromkeys(names, rule)
            return rule

        return register

    def __contains__(self, name: str) -> bool:
        return name in self._rules

    def apply(self, name: str, named: Named, result: Any) -> Scratch | None:
        rule = self._rules.get(name)
        return rule(named, result) if rule else None


def copies(*tensors: torch.Tensor | None) -> list[int]:
    """What calling ``contiguous()`` on each would allocate."""
    return [Copy(tensor.nbytes) for tensor in tensors if tensor is not None and not tensor.is_contiguous()]


def blas_copies(*matrices: torch.Tensor) -> list[int]:
    """The operands, batched or not, that are neither row- nor column-major and so are copied for BLAS."""

    def usable(matrix: torch.Tensor) -> bool:
        (rows, columns), (row_step, column_step) = matrix.shape[-2:], matrix.stride()[-2:]
        by_rows = (column_step == 1 or columns == 1) and (row_step >= max(1, columns) or rows == 1)
        by_columns = (row_step == 1 or rows == 1) and (column_step >= max(1, rows) or columns == 1)
        return by_rows or by_columns

    return [Copy(matrix.nbytes) for matrix in matrices if not usable(matrix)]

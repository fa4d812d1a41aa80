"""Sequence parallelism: between tensor-parallel blocks, each rank holds only its part of the tokens.

From the first layer to the head every gradient is then a part of a sum, unless its parameter is split.
"""

import re
from typing import Any

from torch import Tensor, nn

from dryfit.job.problems import KeyProblem
from dryfit.trainer import collectives
from dryfit.trainer.anatomy import Anatomy, change_input, is_experts
from dryfit.trainer.boundary import Boundary
from dryfit.trainer.tensor_parallel import COLUMN_STYLES, ROW_STYLES, mark_partial, token_dim
from dryfit.trainer.world import Axis

KEY = "accelerator.sequence_parallel"
# Modules that treat each token alone. Any other is given the whole sequence, which is never wrong.
_TOKENWISE = re.compile(r"Norm|Dropout|Activation|MLP|Linear|Identity|LU$|Router|Gate|HyperConnection")


def split_sequence(anatomy: Anatomy, boundary: Boundary | None, plan: dict[str, str], tp: Axis) -> None:
    if boundary is None or not boundary.is_chain:
        raise KeyProblem(KEY, f"{anatomy.name}'s layers take more than the hidden states of the one before. Use false.")
    styles = {module: plan[path] for path, module in anatomy.model.named_modules() if path in plan}
    for layer in anatomy.layers.values():
        for block in layer.children():
            _visit(block, styles, tp)
    if 0 in anatomy.layers:
        change_input(anatomy.layers[0], lambda x: collectives.split(x, tp, 1))
    mark_partial(anatomy, anatomy.model)
    for path, _ in anatomy.model.named_parameters():
        if path in boundary.entry:
            parent, _, name = path.rpartition(".")
            anatomy.layout(anatomy.model.get_submodule(parent), name).partial = False


def _visit(block: nn.Module, styles: dict[nn.Module, str], tp: Axis) -> None:
    inside = {styles.get(module) for module in block.modules()} - {None}
    if is_experts(block) or styles.get(block) in ROW_STYLES:
        return
    if isinstance(block, nn.ModuleList) or any(is_experts(module) for module in block.modules()):
        for child in block.children():
            _visit(child, styles, tp)
    elif inside or not _TOKENWISE.search(type(block).__name__):
        change_input(block, lambda x: collectives.all_gather(x, tp, token_dim(x), for_split_work=True))
        if styles.get(block) not in COLUMN_STYLES and inside.isdisjoint(ROW_STYLES):
            block.register_forward_hook(lambda module, args, output: _own_tokens(output, tp))


def _own_tokens(output: Any, tp: Axis) -> Any:
    if isinstance(output, tuple):
        return (_own_tokens(output[0], tp), *output[1:])
    assert isinstance(output, Tensor)
    return output.narrow(token_dim(output), *tp.span(output.shape[token_dim(output)])).clone()

"""Sequence parallelism: between tensor-parallel blocks, each rank holds only its part of the tokens.

From the first layer to the head every gradient is then a part of a sum, unless its parameter is split.
"""

import re

from dryfit.job.problems import KeyProblem
from dryfit.trainer import collectives
from dryfit.trainer.anatomy import Anatomy, change_input, change_output
from dryfit.trainer.boundary import Boundary
from dryfit.trainer.tensor_parallel import blocks, mark_partial, token_dim
from dryfit.trainer.world import Axis

KEY = "accelerator.sequence_parallel"
# Modules that treat each token alone. Any other is given the whole sequence, which is never wrong.
_TOKENWISE = re.compile(r"Norm|Dropout|Activation|MLP|Linear|Identity|LU$|Router|Gate|HyperConnection")
_MIXES_TOKENS = re.compile(r"Attention|Attn|DeltaNet|Mixer|Conv")  # As in KimiLinearAttention and GatedDeltaNet.


def split_sequence(anatomy: Anatomy, boundary: Boundary | None, plan: dict[str, str], tp: Axis) -> None:
    if boundary is None or not boundary.is_chain:
        raise KeyProblem(KEY, f"{anatomy.name}'s layers take more than the hidden states of the one before. Use false.")
    for block in blocks(anatomy, plan):
        name = type(block.module).__name__
        if block.is_planned or _MIXES_TOKENS.search(name) or not _TOKENWISE.search(name):
            if block.takes_whole:
                change_input(block.module, lambda x: collectives.all_gather(x, tp, token_dim(x), for_split_work=True))
            if block.gives_whole:
                change_output(block.module, lambda x: x.narrow(token_dim(x), *tp.span(x.shape[token_dim(x)])).clone())
    if 0 in anatomy.layers:
        change_input(anatomy.layers[0], lambda x: collectives.split(x, tp, 1))
    mark_partial(anatomy, anatomy.model)
    for path, _ in anatomy.model.named_parameters():
        if path in boundary.entry:
            parent, _, name = path.rpartition(".")
            anatomy.layout(anatomy.model.get_submodule(parent), name).partial = False

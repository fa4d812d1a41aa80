"""Compressed sparse attention: a token attends to a window of recent tokens and to a few summaries of earlier ones.

In production the core is one fused kernel. Here it is an operator with a slow reference kernel, which `dryfit measure`
runs, and shape functions, which give a dry run the fused kernel's memory.
"""

import torch
from torch import nn

from dryfit import register_fake_op

BLOCK = 4  # tokens in a summary
INDEX_HEADS, INDEX_WIDTH = 4, 32
ABSENT = -1


def _weights(query, memory, chosen):
    """query is (batch, tokens, heads, width), memory (batch, entries, width) and chosen (batch, tokens, picks)."""
    picked = memory[torch.arange(len(memory), device=memory.device)[:, None, None], chosen]
    scores = (query @ picked.mT * query.shape[-1] ** -0.5).masked_fill((chosen == ABSENT)[:, :, None], -torch.inf)
    return scores.softmax(-1), picked


@torch.library.custom_op("v4_mini::sparse_attention", mutates_args=())
def sparse_attention(query: torch.Tensor, memory: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    weights, picked = _weights(query, memory, chosen)
    return weights @ picked


@torch.library.custom_op("v4_mini::sparse_attention_backward", mutates_args=())
def sparse_attention_backward(
    grad: torch.Tensor, query: torch.Tensor, memory: torch.Tensor, chosen: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    weights, picked = _weights(query, memory, chosen)
    by_weight = grad @ picked.mT
    by_score = weights * (by_weight - (weights * by_weight).sum(-1, keepdim=True)) * query.shape[-1] ** -0.5
    rows = torch.arange(len(memory), device=memory.device)[:, None, None]
    by_entry = weights.mT @ grad + by_score.mT @ query
    return by_score @ picked, torch.zeros_like(memory).index_put_((rows, chosen), by_entry, accumulate=True)


sparse_attention.register_autograd(
    lambda ctx, grad: (*sparse_attention_backward(grad, *ctx.saved_tensors), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@register_fake_op("v4_mini::sparse_attention")
def sparse_attention_shape(query, memory, chosen):
    return torch.empty_like(query)


@register_fake_op("v4_mini::sparse_attention_backward")
def sparse_attention_backward_shape(grad, query, memory, chosen):
    return torch.empty_like(query), torch.empty_like(memory)


class Compressor(nn.Module):
    """One summary for each whole block of tokens: their mean under a learnt gate."""

    def __init__(self, width, summary_width):
        super().__init__()
        self.project = nn.Linear(width, 2 * summary_width, bias=False)

    def forward(self, hidden):
        blocks = hidden.shape[1] // BLOCK
        values, gates = self.project(hidden[:, : blocks * BLOCK]).unflatten(1, (blocks, BLOCK)).chunk(2, dim=-1)
        return (values * gates.softmax(2)).sum(2)


class Indexer(nn.Module):
    """Picks each token's best summaries with a few narrow heads. No gradient passes through a choice."""

    def __init__(self, width, top_blocks):
        super().__init__()
        self.top_blocks = top_blocks
        self.query = nn.Linear(width, INDEX_HEADS * INDEX_WIDTH, bias=False)
        self.keys = Compressor(width, INDEX_WIDTH)
        self.requires_grad_(False)

    @torch.no_grad()
    def forward(self, hidden, positions):
        query, keys = self.query(hidden).unflatten(-1, (INDEX_HEADS, -1)), self.keys(hidden)
        scores = torch.einsum("bthd,bkd->bthk", query, keys).relu_().sum(2)
        finished = (positions + 1) // BLOCK
        scores.masked_fill_(torch.arange(keys.shape[1], device=hidden.device) >= finished, -torch.inf)
        best = scores.topk(min(self.top_blocks, keys.shape[1])).indices
        return best.masked_fill(best >= finished, ABSENT)


class CompressedSparseAttention(nn.Module):
    """All heads share one entry per token or summary, which serves as both key and value."""

    def __init__(self, width, heads, head_width, window, top_blocks):
        super().__init__()
        self.heads, self.window = heads, window
        self.query = nn.Linear(width, heads * head_width, bias=False)
        self.recent = nn.Linear(width, head_width, bias=False)
        self.summaries = Compressor(width, head_width)
        self.indexer = Indexer(width, top_blocks)
        self.norm = nn.RMSNorm(head_width)
        self.output = nn.Linear(heads * head_width, width, bias=False)

    def forward(self, hidden):
        summaries = self.summaries(hidden)
        memory = self.norm(torch.cat([summaries, self.recent(hidden)], dim=1))
        positions = torch.arange(hidden.shape[1], device=hidden.device)[:, None]
        window = positions - torch.arange(self.window, device=hidden.device)
        window = (window + summaries.shape[1]).masked_fill(window < 0, ABSENT).expand(len(hidden), -1, -1)
        chosen = torch.cat([self.indexer(hidden, positions), window], dim=-1)
        query = self.query(hidden).unflatten(-1, (self.heads, -1))
        return self.output(sparse_attention(query, memory, chosen).flatten(2))

"""An Engram layer (arXiv 2601.07372): a large table looked up by hashes of the last two and three tokens."""

import torch
import torch.distributed as dist
from torch import nn

ORDERS, HASHES, ROW_WIDTH, KERNEL = (2, 3), 4, 64, 4


class Exchange(torch.autograd.Function):
    """An all-to-all of rows, which sends their gradients back the same way."""

    @staticmethod
    def forward(ctx, rows, receive, send, group):
        ctx.way_back = send, receive, group
        received = rows.new_empty(sum(receive), *rows.shape[1:])
        dist.all_to_all_single(received, rows.contiguous(), receive, send, group=group)
        return received

    @staticmethod
    def backward(ctx, grad):
        return Exchange.apply(grad, *ctx.way_back), None, None, None


class ShardedTable(nn.Embedding):
    group = None

    def use_expert_group(self, group):
        """dryfit's trainer calls this when it has split the rows over the expert-parallel ranks."""
        self.group = group

    def forward(self, ids):
        if self.group is None:
            return super().forward(ids)
        rows_each, ranks = len(self.weight), self.group.size()
        wanted, order = ids.flatten().sort()
        asked = torch.bincount(wanted // rows_each, minlength=ranks)
        send, receive = asked.tolist(), Exchange.apply(asked, [1] * ranks, [1] * ranks, self.group).tolist()
        requests = Exchange.apply(wanted % rows_each, receive, send, self.group)
        rows = Exchange.apply(super().forward(requests), send, receive, self.group)
        return rows[order.argsort()].view(*ids.shape, -1)


def hashed(input_ids, rows):
    """(batch, tokens, hashes) rows of the table."""
    tokens = input_ids.shape[1]
    earlier = [nn.functional.pad(input_ids + 1, (back, 0))[:, :tokens] for back in range(max(ORDERS))]
    hashes = []
    for order in ORDERS:
        for _ in range(HASHES):
            mixed = torch.zeros_like(input_ids)
            for back in range(order):
                mixed ^= earlier[back] * pow(1_000_003, 1 + back + max(ORDERS) * len(hashes), 2**31 - 1)
            hashes.append(mixed % (2**31 - 1) % rows)
    return torch.stack(hashes, dim=-1)


class Engram(nn.Module):
    def __init__(self, width, rows):
        super().__init__()
        self.table = ShardedTable(rows, ROW_WIDTH)
        self.key_and_value = nn.Linear(len(ORDERS) * HASHES * ROW_WIDTH, 2 * width, bias=False)
        self.query_norm, self.key_norm, self.value_norm = (nn.RMSNorm(width) for _ in range(3))
        self.convolution = nn.Conv1d(width, width, KERNEL, dilation=max(ORDERS), groups=width, bias=False)

    def forward(self, hidden, input_ids):
        found = self.table(hashed(input_ids, self.table.num_embeddings)).flatten(2)
        key, value = self.key_and_value(found).chunk(2, dim=-1)
        # What was found counts only as far as it agrees with the context.
        agreement = (self.query_norm(hidden) * self.key_norm(key)).sum(-1, keepdim=True) * hidden.shape[-1] ** -0.5
        value = value * agreement.sigmoid()
        past = nn.functional.pad(self.value_norm(value).mT, ((KERNEL - 1) * max(ORDERS), 0))
        return value + nn.functional.silu(self.convolution(past)).mT

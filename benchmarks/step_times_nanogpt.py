"""Train GPT-2 124M on 16 sequences of 1,024 tokens: step_times_nanogpt.py [tf32] [autocast] [compile] [flash] [padded]

It does the work of karpathy/build-nanogpt at the commits that add each of these, whose times are in step_times.json.
"""

import math
import sys

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, LENGTH, BATCH = 768, 12, 1024, 16
VOCABULARY = 50304 if "padded" in sys.argv else 50257


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        up, down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), up, nn.GELU("tanh"), down)
        self.register_buffer("visible", torch.ones(LENGTH, LENGTH).tril())

    def attend(self, query, key, value):
        if "flash" in sys.argv:
            return F.scaled_dot_product_attention(query, key, value, is_causal=True)
        scores = query @ key.mT / math.sqrt(WIDTH // HEADS)
        return scores.masked_fill(self.visible == 0, -math.inf).softmax(-1) @ value

    def forward(self, hidden):
        parts = self.qkv(self.first_norm(hidden)).chunk(3, -1)
        attended = self.attend(*(part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts))
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(12)), nn.LayerNorm(WIDTH))

    def forward(self, tokens):
        hidden = self.tokens(tokens) + self.positions(torch.arange(LENGTH, device="cuda"))
        logits = F.linear(self.blocks(hidden), self.tokens.weight)
        return logits, F.cross_entropy(logits.flatten(0, 1), tokens.flatten())


torch.set_float32_matmul_precision("high" if "tf32" in sys.argv else "highest")
model = torch.compile(Gpt().cuda(), disable="compile" not in sys.argv)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    batch = torch.randint(VOCABULARY, (BATCH, LENGTH)).cuda()
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16, enabled="autocast" in sys.argv):
        logits, loss = model(batch)
    loss.backward()
    optimizer.step()
    torch.cuda.synchronize()

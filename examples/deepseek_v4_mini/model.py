"""A small model in the style of DeepSeek-V4. It is a plain torch.nn.Module from token ids to logits."""

from torch import nn
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE

from .attention import CompressedSparseAttention
from .engram import Engram


class Layer(nn.Module):
    def __init__(self, width, attention, experts, engram):
        super().__init__()
        self.engram = engram
        self.attention_norm, self.attention = nn.RMSNorm(width), attention
        self.mlp_norm, self.mlp = nn.RMSNorm(width), experts

    def forward(self, hidden, input_ids):
        if self.engram is not None:
            hidden = hidden + self.engram(hidden, input_ids)
        hidden = hidden + self.attention(self.attention_norm(hidden))
        return hidden + self.mlp(self.mlp_norm(hidden))


class DeepSeekV4Mini(nn.Module):
    def __init__(
        self,
        vocab_size=129280,
        width=2048,
        layers=8,
        heads=16,
        head_width=256,
        window=128,
        top_blocks=256,
        expert_count=64,
        experts_per_token=6,
        expert_width=1024,
        engram_layers=(1,),
        engram_rows=1 << 22,
    ):
        super().__init__()
        moe = DeepseekV3Config(
            hidden_size=width,
            moe_intermediate_size=expert_width,
            n_routed_experts=expert_count,
            num_experts_per_tok=experts_per_token,
            n_group=1,
            topk_group=1,
        )
        self.embedding = nn.Embedding(vocab_size, width)
        self.layers = nn.ModuleList(
            Layer(
                width,
                CompressedSparseAttention(width, heads, head_width, window, top_blocks),
                DeepseekV3MoE(moe),
                Engram(width, engram_rows) if index in engram_layers else None,
            )
            for index in range(layers)
        )
        self.norm = nn.RMSNorm(width)
        self.head = nn.Linear(width, vocab_size, bias=False)

    def forward(self, input_ids):
        hidden = self.embedding(input_ids)
        for layer in self.layers:
            hidden = layer(hidden, input_ids)
        return self.head(self.norm(hidden))

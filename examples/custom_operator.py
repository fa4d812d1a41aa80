"""A Llama whose MLP calls a vendor's fused SwiGLU kernel, which this host need not have.

A dry run cannot see into a kernel. `register_fake_op` tells it what the kernel returns.
"""

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

from dryfit import register_fake_op

# The vendor's library would declare these and bring their kernels.
torch.library.define("acme::swiglu", "(Tensor gate, Tensor up) -> Tensor")
torch.library.define("acme::swiglu_backward", "(Tensor grad, Tensor gate, Tensor up) -> (Tensor, Tensor)")


@register_fake_op("acme::swiglu")
def swiglu_shape(gate, up):
    return torch.empty_like(gate)


@register_fake_op("acme::swiglu_backward")
def swiglu_backward_shape(grad, gate, up):
    return torch.empty_like(gate), torch.empty_like(up)


class SwiGLU(torch.autograd.Function):
    """Saves two tensors for backward, where `silu(gate) * up` saves three."""

    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        return torch.ops.acme.swiglu(gate, up)

    @staticmethod
    def backward(ctx, grad):
        return torch.ops.acme.swiglu_backward(grad, *ctx.saved_tensors)


class FusedMLP(LlamaMLP):
    def forward(self, x):
        return self.down_proj(SwiGLU.apply(self.gate_proj(x), self.up_proj(x)))


def build_model(config_path, **overrides):
    """Called on the meta device, so nothing here takes memory."""
    config = AutoConfig.from_pretrained(config_path, **overrides)
    model = AutoModelForCausalLM.from_config(config)
    for layer in model.model.layers:
        layer.mlp = FusedMLP(config)
    return model

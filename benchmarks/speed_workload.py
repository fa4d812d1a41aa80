"""Two FSDP2 steps of a Hugging Face Llama, as an ordinary CUDA script: speed_workload.py CONFIG [LAYERS]."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoConfig, AutoModelForCausalLM


def build(config, **sharding):
    model = AutoModelForCausalLM.from_config(config)
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mp_policy=policy, **sharding)
    return model.train()


def step(model, optimizer, tokens):
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


if __name__ == "__main__":
    dist.init_process_group("nccl")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    config = AutoConfig.from_pretrained(sys.argv[1], use_cache=False)
    config.num_hidden_layers = int(sys.argv[2]) if sys.argv[2:] and sys.argv[2] != "0" else config.num_hidden_layers
    mesh = dist.init_device_mesh("cuda", (dist.get_world_size(),))
    with torch.device("meta"):
        model = build(config, mesh=mesh)
    model.to_empty(device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(config.vocab_size, (1, 8192), device="cuda")
    for _ in range(2):
        step(model, optimizer, tokens)
    dist.destroy_process_group()

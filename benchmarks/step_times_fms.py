"""Train Llama 2 with FSDP1 and compiled blocks: step_times_fms.py 7b|13b|34b|70b

It does the work of foundation-model-stack/fms-fsdp, whose times are in step_times.json. The source does not say which
blocks it checkpoints, so their share is read from the ratio of its hardware and model utilizations.
"""

import os
import sys
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from measured.llama_parallel import Llama
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.wrap import CustomPolicy

VOCABULARY, BATCH, LENGTH, HEAD = 32000, 2, 4096, 128
# Width, feed-forward width, layers, heads of keys and values, and the interval between checkpointed blocks.
WIDTH, HIDDEN, LAYERS, KEY_HEADS, EVERY = {
    "7b": (4096, 11008, 32, 32, None),
    "13b": (5120, 13824, 40, 40, 2),
    "34b": (8192, 22016, 48, 8, 1),
    "70b": (8192, 28672, 80, 8, 1),
}[sys.argv[1]]

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
sizes = {"width": WIDTH, "hidden": HIDDEN, "layers": LAYERS, "heads": WIDTH // HEAD, "kv_heads": KEY_HEADS}
with torch.device("meta"):
    llama = Llama(SimpleNamespace(**sizes, vocab=VOCABULARY, pp=1, norm="upcast", recipe="mixed"), stage=0)
llama.turns = torch.ones(LENGTH, 1, HEAD // 2, dtype=torch.complex64, device="cuda")
for index, block in enumerate(llama.layers):
    llama.layers[index] = torch.compile(checkpoint_wrapper(block) if EVERY and index % EVERY == 0 else block)
blocks = set(llama.layers)
model = FullyShardedDataParallel(
    llama,
    sharding_strategy=ShardingStrategy.FULL_SHARD if EVERY else ShardingStrategy.HYBRID_SHARD,
    auto_wrap_policy=CustomPolicy(blocks.__contains__),
    mixed_precision=MixedPrecision(torch.bfloat16, torch.bfloat16),
    param_init_fn=lambda module: module.to_empty(device="cuda", recurse=False),
    device_id=torch.cuda.current_device(),
    use_orig_params=True,
)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    batch = torch.randint(VOCABULARY, (BATCH, LENGTH)).cuda()
    optimizer.zero_grad()
    F.cross_entropy(model(batch).flatten(0, 1), batch.flatten()).backward()
    model.clip_grad_norm_(1.0).item()
    optimizer.step()

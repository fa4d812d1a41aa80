"""A training loop with Accelerate: dryfit run --world-size 8 accelerate_loop.py MODEL"""

import sys

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM

accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=2)
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32).train()
loader = torch.utils.data.DataLoader(torch.randint(1000, (256, 1024)), batch_size=2, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)

for ids in loader:
    with accelerator.accumulate(model):
        loss = model(input_ids=ids, labels=ids).loss
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    if accelerator.sync_gradients:
        accelerator.print(f"loss {accelerator.gather(loss.detach()).mean().item():.3f}")
        accelerator.save_state("checkpoint")

"""LLaVA 7B's first stage, which trains only the projector: dryfit run vision_language.py"""

import torch
from transformers import LlavaConfig, LlavaForConditionalGeneration

config = LlavaConfig(text_config={"model_type": "llama", "vocab_size": 32064})
model = LlavaForConditionalGeneration(config).to("cuda", torch.bfloat16).requires_grad_(False)
projector = model.model.multi_modal_projector.requires_grad_(True)
optimizer = torch.optim.AdamW(projector.parameters())

for _ in range(3):
    ids = torch.randint(1000, (4, 1024))
    ids[:, 1 : 1 + config.image_seq_length] = config.image_token_id
    labels = ids.masked_fill(ids == config.image_token_id, -100)
    images = torch.randn(4, 3, 336, 336, dtype=torch.bfloat16)
    model(input_ids=ids.cuda(), pixel_values=images.cuda(), labels=labels.cuda()).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

"""Image classification with ViT-Base in bf16: dryfit run vit.py"""

import torch
from transformers import ViTConfig, ViTForImageClassification

model = ViTForImageClassification(ViTConfig(num_labels=1000)).cuda()
optimizer = torch.optim.AdamW(model.parameters())

for _ in range(3):
    images, labels = torch.randn(64, 3, 224, 224, device="cuda"), torch.randint(1000, (64,), device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(pixel_values=images, labels=labels).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

"""Stable Diffusion's UNet on 512-pixel latents (needs diffusers): dryfit run diffusion_unet.py"""

import torch
from diffusers import DDPMScheduler, UNet2DConditionModel

unet = UNet2DConditionModel(sample_size=64, cross_attention_dim=768).cuda()
scheduler = DDPMScheduler()
optimizer = torch.optim.AdamW(unet.parameters())

for _ in range(3):
    latents, text = torch.randn(4, 4, 64, 64, device="cuda"), torch.randn(4, 77, 768, device="cuda")
    noise, times = torch.randn_like(latents), torch.randint(1000, (4,), device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        predicted = unet(scheduler.add_noise(latents, noise, times), times, text).sample
    torch.nn.functional.mse_loss(predicted.float(), noise).backward()
    optimizer.step()
    optimizer.zero_grad()

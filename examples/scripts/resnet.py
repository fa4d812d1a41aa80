"""Image classification with ResNet-50, channels last, in fp16: dryfit run resnet.py"""

import torch
from transformers import ResNetConfig, ResNetForImageClassification

model = ResNetForImageClassification(ResNetConfig(num_labels=1000)).to("cuda", memory_format=torch.channels_last)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
scaler = torch.amp.GradScaler()

for _ in range(3):
    images = torch.randn(256, 3, 224, 224).to("cuda", memory_format=torch.channels_last)
    labels = torch.randint(1000, (256,)).cuda()
    with torch.autocast("cuda", torch.float16):
        loss = model(pixel_values=images, labels=labels).loss
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()

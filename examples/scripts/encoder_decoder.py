"""Translation with T5-Small on padded batches, then beam search: dryfit run --steps 0 encoder_decoder.py"""

import torch
from transformers import T5Config, T5ForConditionalGeneration

model = T5ForConditionalGeneration(T5Config(decoder_start_token_id=0)).cuda()
optimizer = torch.optim.AdamW(model.parameters())

for _ in range(3):
    mask = (torch.arange(512) < torch.randint(64, 513, (16, 1))).long().cuda()
    source, target = torch.randint(2, 32000, (16, 512)).cuda() * mask, torch.randint(2, 32000, (16, 128)).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(input_ids=source, attention_mask=mask, labels=target).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

print(model.eval().generate(source, attention_mask=mask, num_beams=4, max_new_tokens=16).shape)

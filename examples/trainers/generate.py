"""Inference with a KV cache: dryfit run generate.py MODEL"""

import sys

import torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16, device_map="cuda")
prompts = torch.randint(10, 1000, (8, 1024), device="cuda")
print(model.generate(prompts, max_new_tokens=32, do_sample=True, top_p=0.9).shape)

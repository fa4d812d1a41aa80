"""Hugging Face Trainer, with FSDP or with LoRA.

dryfit run --world-size 8 hf_trainer.py MODEL --fsdp
dryfit run hf_trainer.py MODEL --lora
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("model", help="a hub id, or a folder with a config.json")
parser.add_argument("--fsdp", action="store_true")
parser.add_argument("--lora", action="store_true")
args = parser.parse_args()

settings = TrainingArguments(
    "checkpoints", per_device_train_batch_size=2, bf16=True, save_steps=1, save_total_limit=1, fsdp=args.fsdp or None
)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
if args.lora:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))

rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1000, (256, 1024))]
Trainer(model, settings, train_dataset=rows).train()

"""TRL's supervised fine-tuning: dryfit run trl_sft.py MODEL"""

import sys

from datasets import Dataset
from trl import SFTConfig, SFTTrainer

texts = Dataset.from_dict({"text": ["The quick brown fox jumps over the lazy dog. " * 200] * 64})
settings = SFTConfig("checkpoints", per_device_train_batch_size=2, max_length=1024, logging_steps=1)
SFTTrainer(sys.argv[1], settings, train_dataset=texts).train()

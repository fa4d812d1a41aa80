"""TRL's direct preference optimization, with its reference model: dryfit run trl_dpo.py MODEL"""

import sys

from datasets import Dataset
from trl import DPOConfig, DPOTrainer

pair = {"prompt": "Describe a fox.", "chosen": " It is quick and brown." * 100, "rejected": " It is a lazy dog." * 50}
settings = DPOConfig("checkpoints", per_device_train_batch_size=2, max_length=1024, logging_steps=1)
DPOTrainer(sys.argv[1], args=settings, train_dataset=Dataset.from_list([pair] * 64)).train()

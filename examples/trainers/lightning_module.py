"""Lightning, with DDP or FSDP: dryfit run --world-size 8 lightning_module.py MODEL ddp|fsdp"""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy
from transformers import AutoModelForCausalLM


class LanguageModel(lightning.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()

    def training_step(self, ids):
        loss = self.model(input_ids=ids, labels=ids, use_cache=False).loss
        self.log("loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


module = LanguageModel(sys.argv[1])
strategy = FSDPStrategy(auto_wrap_policy={type(module.model.model.layers[0])}) if sys.argv[2] == "fsdp" else "ddp"
checkpoints = ModelCheckpoint(every_n_train_steps=1)
trainer = lightning.Trainer(strategy=strategy, precision="bf16-mixed", max_epochs=1, callbacks=[checkpoints])
trainer.fit(module, torch.utils.data.DataLoader(torch.randint(1000, (256, 1024)), batch_size=2))

"""An autoencoder under Lightning.

python examples/lightning_trainer.py

Without the callback, `traceml run` records the same.
"""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

import traceml
from traceml.integrations.lightning import TraceMLCallback


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))

    def training_step(self, batch):
        return nn.functional.mse_loss(self.layers(batch), batch)

    def validation_step(self, batch):
        self.log("loss", nn.functional.mse_loss(self.layers(batch), batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


data = torch.randn(400, 64, 256)
trainer = lightning.Trainer(
    max_epochs=2, devices=1, logger=False, enable_checkpointing=False, callbacks=[TraceMLCallback()]
)
trainer.fit(Autoencoder(), DataLoader(data, batch_size=8), DataLoader(data[:32], batch_size=8))

traceml.final_summary(print_text=True)

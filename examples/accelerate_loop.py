"""An Accelerate loop with gradient accumulation. It needs no change to be recorded.

traceml run examples/accelerate_loop.py
traceml run -- accelerate launch examples/accelerate_loop.py
"""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

accelerator = Accelerator(gradient_accumulation_steps=2)
model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))
loader = DataLoader(torch.randn(800, 32, 256), batch_size=4)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)

for batch in loader:
    with accelerator.accumulate(model):
        loss = nn.functional.mse_loss(model(batch), batch)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
accelerator.print(f"final loss {loss.item():.3f}")
accelerator.end_training()

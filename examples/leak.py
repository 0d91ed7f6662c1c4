"""A loop that keeps every step's predictions, so its memory grows until the job is killed.

traceml run examples/leak.py
traceml run examples/leak.py --args --no-leak
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--no-leak", action="store_true", help="keep only each step's loss")
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args()

    torch.manual_seed(0)
    loader = DataLoader([torch.randn(512, 512)] * args.steps, batch_size=None)
    model = nn.Sequential(nn.Linear(512, 256), nn.GELU(), nn.Linear(256, 512))
    criterion = nn.MSELoss()
    optimizer = torch.optim.AdamW(model.parameters())

    history = []
    for batch in loader:
        predictions = model(batch)
        loss = criterion(predictions, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(loss.item() if args.no_leak else predictions.detach())
    print(f"final loss {loss.item():.3f}")


if __name__ == "__main__":
    main()

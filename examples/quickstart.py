"""A small image classifier whose loader decodes every image again in every epoch.

traceml run examples/quickstart.py --run-dir traceml_runs/slow
traceml run examples/quickstart.py --run-dir traceml_runs/fixed --args --cache
traceml diff traceml_runs/slow traceml_runs/fixed
"""

import argparse
import zlib

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class CompressedImages(Dataset):
    """Noisy 256x256 images, stored compressed. The label is the brightness."""

    def __init__(self, count=128):
        random = np.random.default_rng(0)
        self.files = [
            zlib.compress(random.integers(16, size=(3, 256, 256), dtype=np.uint8) + index % 4, 1)
            for index in range(count)
        ]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        pixels = np.frombuffer(zlib.decompress(self.files[index]), dtype=np.uint8)
        image = torch.tensor(pixels, dtype=torch.float32).view(3, 256, 256)
        return nn.functional.avg_pool2d(image, 8) - 9, index % 4


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--cache", action="store_true", help="the fix: decode each image once")
    parser.add_argument("--epochs", type=int, default=12)
    args = parser.parse_args()

    torch.manual_seed(0)
    images = CompressedImages()
    if args.cache:
        images = [images[index] for index in range(len(images))]
    loader = DataLoader(images, batch_size=16, shuffle=True)
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4)),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    for epoch in range(1, args.epochs + 1):
        for batch, labels in loader:
            loss = nn.functional.cross_entropy(model(batch), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if epoch % 4 == 0:
            print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()

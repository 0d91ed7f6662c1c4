"""What recording adds to a ResNet-50 training step on a CUDA device.

    python -m benchmarks.gpu_overhead [--batch-size 64] [--steps 50] [--rounds 20]

One process trains on pinned synthetic batches from a DataLoader, under autocast. Each round times
a stretch of steps without the recorder and one with it, in alternating order, and synchronizes
only around a stretch. The overhead is the median over rounds of their ratio, with a 95% bootstrap
interval. Without CUDA it says so and measures nothing; `--device cpu` is for trying it out.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import traceml

TARGET_PCT = 0.2
WARMUP_STEPS = 3


def convolution(inputs, outputs, size, stride=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        outputs = 4 * width
        self.body = nn.Sequential(
            convolution(inputs, width, 1),
            nn.ReLU(inplace=True),
            convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            convolution(width, outputs, 1),
        )
        same = inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if same else convolution(inputs, outputs, 1, stride)

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu_()


def resnet50():
    layers = [convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    inputs = 64
    for width, blocks, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width, stride if block == 0 else 1))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


def measure(options):
    """Milliseconds per step of each round: without the recorder, and with it."""
    device = torch.device(options.device)
    cuda = device.type == "cuda"
    wait = torch.cuda.synchronize if cuda else lambda: None
    model = resnet50().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    shape = (options.batch_size, 3, options.image_size, options.image_size)
    batch = [torch.randn(shape), torch.randint(1000, shape[:1])]
    batch = [tensor.pin_memory() if cuda else tensor for tensor in batch]
    loader = DataLoader([batch] * (WARMUP_STEPS + options.steps), batch_size=None)

    def stretch_ms():
        for step, tensors in enumerate(loader):
            if step == WARMUP_STEPS:
                wait()
                start = time.perf_counter()
            images, labels = (tensor.to(device, non_blocking=True) for tensor in tensors)
            with torch.autocast(device.type, enabled=cuda):
                loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        wait()
        return (time.perf_counter() - start) * 1000 / options.steps

    def recorded_ms():
        with tempfile.TemporaryDirectory() as folder:
            traceml.init(run_dir=Path(folder, "run"))
            try:
                milliseconds = stretch_ms()
            finally:
                traceml.finish()
            query = f"select 1 from steps where clock = '{'device' if cuda else 'host'}'"
            if traceml.load(Path(folder, "run")).sql(query).height < options.steps:
                raise SystemExit("Steps were not timed on the device, so the figure would flatter.")
        return milliseconds

    stretch_ms()
    times = {stretch_ms: [], recorded_ms: []}
    for index in range(options.rounds):
        for arm in list(times)[:: 1 if index % 2 else -1]:
            times[arm].append(arm())
    return times[stretch_ms], times[recorded_ms]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    for name, default in (("batch-size", 64), ("image-size", 224), ("steps", 50), ("rounds", 20)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        print("Skipped: no CUDA device.")
        return
    plain, recorded = measure(options)
    overheads = 100 * (np.array(recorded) / plain - 1)
    resampled = np.random.default_rng(0).choice(overheads, (2000, len(overheads)))
    low, high = np.percentile(np.median(resampled, axis=1), [2.5, 97.5])
    name = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"ResNet-50, batch {options.batch_size}, {name}, torch {torch.__version__}")
    print(f"plain     {statistics.median(plain):9.3f} ms per step")
    print(f"recorded  {statistics.median(recorded):9.3f} ms per step")
    print(
        f"overhead  {np.median(overheads):+9.3f}% ({low:+.3f}% to {high:+.3f}%)"
        f"   target on a GPU: under {TARGET_PCT}%"
    )


if __name__ == "__main__":
    main()

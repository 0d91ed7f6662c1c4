"""Recording from inside a script: explicit steps, a phase of your own, and the summary.

python examples/annotated.py
"""

import torch
from torch import nn

import traceml


def batches(count):
    for _ in range(count):
        yield torch.randn(256, 256)


def main():
    traceml.init(tags={"experiment": "denoise"})
    model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))
    optimizer = torch.optim.AdamW(model.parameters())

    for clean in traceml.trace_input(batches(150)):
        with traceml.trace_step(model, samples=len(clean)):
            with traceml.phase("augment"):
                noisy = clean + 0.1 * torch.randn_like(clean)
            loss = nn.functional.mse_loss(model(noisy), clean)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            traceml.log(loss=loss)

    traceml.final_summary(print_text=True)


if __name__ == "__main__":
    main()

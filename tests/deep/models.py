import time

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import traceml


class _Sleep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward_s, backward_s):
        ctx.backward_s = backward_s
        time.sleep(forward_s)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(ctx.backward_s)
        return gradient, None, None


class Slow(nn.Module):
    def __init__(self, forward_s=0.0, backward_s=0.0):
        super().__init__()
        self.seconds = (forward_s, backward_s)

    def forward(self, x):
        return _Sleep.apply(x, *self.seconds)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, 2, batch_first=True)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width),
            nn.ReLU(inplace=True),
            nn.Dropout(0.1),
            nn.Linear(2 * width, width),
        )
        self.extra = Slow()

    def forward(self, x):
        y = self.norm(x)
        x = x + self.attention(y, y, y)[0]
        x += self.extra(self.mlp(x.clone()))
        return x


class Transformer(nn.Module):
    """In-place operations, dropout, a tuple output and a tied weight."""

    def __init__(self, blocks=3, width=8, reentrant=None):
        super().__init__()
        self.embed = nn.Embedding(10, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(blocks))
        self.head = nn.Linear(width, 10, bias=False)
        self.head.weight = self.embed.weight
        self.reentrant = reentrant

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            if self.reentrant is None:
                x = block(x)
            else:
                x = checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x)


TOKENS = torch.arange(12).reshape(2, 6) % 10


def train(model, batch, steps, optimizer=None, loss_of=lambda output: output.square().mean()):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    losses = []
    for _ in range(steps):
        with traceml.trace_step(model):
            loss = loss_of(model(batch))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def least(run, *columns):
    """By layer, the least of its samples: a busy machine can only add time."""
    picked = ", ".join(f"min({column}) as {column}" for column in columns)
    rows = run.sql(f"select layer, {picked} from layers group by layer").rows()
    return {layer: values[0] if len(columns) == 1 else tuple(values) for layer, *values in rows}

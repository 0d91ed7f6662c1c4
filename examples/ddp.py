"""DistributedDataParallel on the CPU, where one rank can be given slow storage.

traceml run examples/ddp.py --nproc-per-node 2 --args --slow-rank 1
"""

import argparse
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Shards(Dataset):
    def __init__(self, count, latency_s):
        self.features = torch.randn(count, 256)
        self.latency_s = latency_s

    def __len__(self):
        return len(self.features)

    def __getitem__(self, index):
        time.sleep(self.latency_s)  # stands in for a read from remote storage
        return self.features[index].expand(64, -1)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--slow-rank", type=int, help="the rank whose reads take 5 ms each")
    parser.add_argument("--steps", type=int, default=120)
    args = parser.parse_args()

    torch.manual_seed(0)
    latency_s = 0.005 if dist.get_rank() == args.slow_rank else 0
    shards = Shards(args.steps * 4 * dist.get_world_size(), latency_s)
    loader = DataLoader(shards, batch_size=4, sampler=DistributedSampler(shards))
    layers = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(model.parameters())

    for batch in loader:
        loss = nn.functional.mse_loss(model(batch), batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if dist.get_rank() == 0:
        print(f"final loss {loss.item():.3f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()

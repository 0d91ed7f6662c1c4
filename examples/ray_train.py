"""Two Ray Train workers on a local Ray, recording into one directory.

python examples/ray_train.py traceml_runs/ray
traceml analyze traceml_runs/ray
"""

import os
import sys
import tempfile

import ray
import ray.train.torch
import torch
from torch import nn
from torch.utils.data import DataLoader

import traceml


def train(config):
    traceml.init(run_dir=config["run_dir"])
    layers = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256))
    model = ray.train.torch.prepare_model(layers)
    loader = ray.train.torch.prepare_data_loader(
        DataLoader(torch.randn(480, 64, 256), batch_size=4)
    )
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in loader:
        loss = nn.functional.mse_loss(model(batch), batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    traceml.finish()  # Ray kills its workers, so they never reach Python's exit


if __name__ == "__main__":
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Workers have a working directory of their own, so the path must be absolute.
    run_dir = os.path.abspath(sys.argv[1] if len(sys.argv) > 1 else "traceml_runs/ray")
    ray.init(address="local", num_cpus=3, include_dashboard=False, object_store_memory=2**27)
    with tempfile.TemporaryDirectory() as storage:
        ray.train.torch.TorchTrainer(
            train,
            train_loop_config={"run_dir": run_dir},
            scaling_config=ray.train.ScalingConfig(num_workers=2),
            run_config=ray.train.RunConfig(storage_path=storage),
        ).fit()
    ray.shutdown()

"""Logs the summary to MLflow. Without MLFLOW_TRACKING_URI, the store is ./mlflow.db.

python examples/mlflow_tracking.py
"""

import os

import mlflow
import torch
from torch import nn
from torch.utils.data import DataLoader

import traceml

mlflow.set_tracking_uri(os.environ.get("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db"))
traceml.init()
model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))
optimizer = torch.optim.AdamW(model.parameters())

with mlflow.start_run():
    for batch in DataLoader(torch.randn(400, 64, 256), batch_size=4):
        loss = nn.functional.mse_loss(model(batch), batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    summary = traceml.flat_summary()
    mlflow.set_tags({key: value for key, value in summary.items() if isinstance(value, str)})
    mlflow.log_metrics({key: value for key, value in summary.items() if not isinstance(value, str)})
    print(summary.get("traceml/verdict/status"))

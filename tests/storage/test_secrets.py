import os
import sys
from pathlib import Path

import polars as pl
import pytest

from tests.storage.jobs import Loop, run, settings
from traceml.format.layout import Failure
from traceml.recorder.masking import mask, mask_arguments

# Built from parts, so that no scanner takes this file for a leak.
HUB_TOKEN = "hf_" + "abcdefghijklmnopqrstuvwxyzABCDEFGH"
RANDOM = "wJalrXUtnFEMI" + "/K7MDENG/bPxRfiCY9eXaMp1EkEy"


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("--api-key hunter2 --lr 0.1", "--api-key *** --lr 0.1"),
        ("--hf_token=hunter2", "--hf_token=***"),
        ("--dbPassword -hunter2", "--dbPassword ***"),
        ("+logger.wandb.key=hunter2", "+logger.wandb.key=***"),
        ("--use-auth-token --epochs 3", "--use-auth-token --epochs 3"),
        (HUB_TOKEN, "***"),
        ("--x " + "sk-" + "proj-0123456789abcdef", "--x ***"),
        ("--x " + "AKIA" + "IOSFODNN7EXAMPLE", "--x ***"),
        ("--x " + RANDOM, "--x ***"),
        ("--x " + "0123456789abcdef" * 2, "--x ***"),
        ("postgres://me:p@ss@db.example/x", "postgres://***@db.example/x"),
        ("https://example.com/a.tar?se=1&sv=2", "https://example.com/a.tar?***"),
        ('--config {"password":"hunter2","lr":1}', '--config {"password":***,"lr":1}'),
    ],
)
def test_secrets_in_arguments_are_masked(given, stored):
    assert " ".join(mask_arguments(given.split())) == stored


@pytest.mark.parametrize(
    "given",
    [
        "--max-tokens 4096 --tokenizer gpt2 --num_key_value_heads 8 --passes 2 --keypoints 17",
        "--model meta-llama/Llama-3.1-8B-Instruct --lr=3e-4 data.batch_size=64",
        "--data /datasets/ImageNet2012/train_shards_v2/part-00001-of-01024.tar",
        "--class GPT2LMHeadModelWithValueHead --out s3://bucket/runs/2025-01-01_12-00-00",
    ],
)
def test_ordinary_arguments_are_kept(given):
    assert " ".join(mask_arguments(given.split())) == given


def test_messages_lose_their_secrets_and_their_home_directory(monkeypatch):
    monkeypatch.setenv("HOME", "/home/somebody")
    assert mask("401: Authorization: Bearer abc.def for /home/somebody/x") == (
        "401: Authorization: *** for ~/x"
    )
    assert mask("'curl --password hunter2 -v' failed") == "'curl --password *** -v' failed"


def record_among_secrets(run_dir):
    sys.argv[1:] = ["--token", "hunter2", "--data", str(Path.home() / "data"), HUB_TOKEN]
    loop = Loop(run_dir).steps(3)
    loop.writer.describe({"tag.api_key": "hunter2", "tag.commit": "0123456789abcdef" * 2})
    loop.writer.event("exception", 2, "input", detail=f"bad token {HUB_TOKEN}")
    loop.writer.fail(Failure("OSError", f"password=hunter2 in {Path.home()}", 3, "input", None))
    loop.close()


def test_no_file_of_a_run_holds_a_secret(tmp_path):
    home = tmp_path / "somebody"
    variables = {"HOME": home, "WANDB_API_KEY": "hunter2", "NCCL_X": "hunter2", "NCCL_ALGO": "Ring"}
    run(record_among_secrets, tmp_path / "run", env=variables)
    text = "".join(
        str(pl.read_parquet(path).rows()) if path.suffix == ".parquet" else path.read_text()
        for path in (tmp_path / "run").rglob("*")
        if path.is_file()
    )
    for secret in ("hunter2", HUB_TOKEN, "somebody", os.getcwd() + "/"):
        assert secret not in text
    found = settings(tmp_path / "run")
    assert (found["env.NCCL_ALGO"], found["tag.commit"]) == ("Ring", "0123456789abcdef" * 2)
    assert "~/data" in found["argv"]

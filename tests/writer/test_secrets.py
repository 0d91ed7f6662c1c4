import os
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

from tests.writer.jobs import Loop, run, settings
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
        ("WANDB.API_KEY hunter2 SOLVER.LR 0.1", "WANDB.API_KEY *** SOLVER.LR 0.1"),
        ("login password swordfish", "login password ***"),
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


@pytest.mark.parametrize(
    "message",
    [
        str(subprocess.CalledProcessError(1, ["up", "--password", "hunter2", "-v"])),
        str(subprocess.TimeoutExpired(("up", "--api-key", "hunter2 and more"), 5)),
        str(subprocess.CalledProcessError(1, [b"up", b"--token", b"hunter2"])),
        str(subprocess.CalledProcessError(1, "up WANDB.API_KEY hunter2")),
        '["HF_TOKEN",\n "hunter2"]',
        "[('password', 'hunter2')]",
        "cannot log in with password hunter2",
        "bad token hunter2",
        "AWS_SECRET_ACCESS_KEY hunter was refused",
    ],
)
def test_a_secret_is_masked_as_the_next_word_or_item_after_its_name(message):
    assert "hunter" not in mask(message)
    assert "and more" not in mask(message)


@pytest.mark.parametrize(
    "message",
    [
        "Token indices sequence length is longer than the maximum; unexpected token at position 5",
        "Missing key layer1.weight in ['input_ids', 'token_type_ids', 'attention_mask']",
        "expected one of ['query', 'key', 'value'], and the pad_token must be set",
        "password authentication failed for user; the api_key is not set",
        "Command '['up', '--use-auth-token', '--epochs', '3']' failed on token 50257",
    ],
)
def test_ordinary_messages_are_kept(message):
    assert mask(message) == message


def record_among_secrets(run_dir):
    sys.argv[1:] = ["--token", "hunter2", "--data", str(Path.home() / "data"), HUB_TOKEN]
    loop = Loop(run_dir).steps(3)
    loop.writer.describe({"tag.api_key": "hunter2", "tag.commit": "0123456789abcdef" * 2})
    loop.writer.describe({"tag.config": {"api_key": "hunter2"}, "tag.url": "s3://a/b?s=hunter2"})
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

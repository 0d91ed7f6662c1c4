"""Runs the product the way users do: in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def environment(**extra):
    """One thread per process, so that ranks and loader workers do not fight over few cores."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("TRACEML_")}
    path = os.pathsep.join([str(Path(sys.executable).parent), inherited.get("PATH", "")])
    return {**inherited, "PATH": path, "OMP_NUM_THREADS": "1"} | {
        key: str(value) for key, value in extra.items()
    }


def python(*args, code=0, env=None, timeout=240, **options):
    """Run Python, and fail with its output unless it exits with `code` (None takes any)."""
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        env=environment(**(env or {})),
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert code in (None, done.returncode), f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def cli(*args, **options):
    """Run the `traceml` command."""
    return python("-m", "traceml", *args, **options)

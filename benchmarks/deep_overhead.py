"""What deep mode adds to a step, beside torch.profiler.

    python -m benchmarks.deep_overhead [--steps 94] [--rounds 5] [--width 64] [--blocks 6]

A small transformer trains on one thread: many modules and little arithmetic, the worst case for
both tools. Each round runs every arm for the same steps, in rotating order, and each figure is
the median over rounds of the arm's ratio to the plain loop. Times are the process's CPU time, so
they include the recorder's background thread. Deep mode's figure includes the ordinary recorder,
and is taken after its dense first samples; the default length holds two later ones. The profiler
records CPU activity at its default settings, and stopping and parsing are left out, in its favour.
"""

import argparse
import statistics
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import traceml
from traceml.recorder.deep.sampler import SAMPLE_GAPS

TARGET_SHARE = 1 / 3


@contextmanager
def recording(model=None, gaps=SAMPLE_GAPS[-1:]):
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("traceml.recorder.deep.sampler.SAMPLE_GAPS", gaps),
    ):
        traceml.init(run_dir=Path(folder, "run"))
        if model is not None:
            traceml.trace_model_instance(model)
        yield
        traceml.finish()
        if model is not None and traceml.load(Path(folder, "run")).summary()["layers"] is None:
            raise SystemExit("Deep mode measured nothing, so the figure would flatter.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name, default in (("steps", 94), ("rounds", 5), ("width", 64), ("blocks", 6)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    torch.set_num_threads(1)
    block = nn.TransformerEncoderLayer(options.width, 4, 4 * options.width, 0.0, batch_first=True)
    model = nn.TransformerEncoder(block, options.blocks, enable_nested_tensor=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    batch = torch.randn(4, 16, options.width)

    def step_ms(steps):
        start = time.process_time()
        for _ in range(steps):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return (time.process_time() - start) * 1000 / steps

    arms = {
        "plain": nullcontext,
        "traceml run": recording,
        "traceml deep": lambda: recording(model),
        "  a sampled step": lambda: recording(model, gaps=(1,)),
        "torch.profiler": torch.profiler.profile,
    }
    times = {name: [] for name in arms}
    for index in range(options.rounds):
        for name in (list(arms) * 2)[index % len(arms) :][: len(arms)]:
            with arms[name]():
                step_ms(3)
                times[name].append(step_ms(options.steps))

    modules = sum(1 for _ in model.modules())
    print(f"{modules} modules, {options.rounds} rounds of {options.steps} steps")
    overhead = {}
    for name, rounds in times.items():
        ratios = [ms / plain for ms, plain in zip(rounds, times["plain"], strict=True)]
        overhead[name] = statistics.median(ratios) - 1
        print(f"{name:18}{statistics.median(rounds):8.2f} ms {overhead[name]:+8.1%}")
    share = overhead["traceml deep"] / overhead["torch.profiler"]
    print(
        f"deep mode adds {share:.2f} of what the profiler adds   target: under {TARGET_SHARE:.2f}"
    )


if __name__ == "__main__":
    main()

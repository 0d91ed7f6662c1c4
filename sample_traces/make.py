"""Record the sample traces again, on a quiet machine: python sample_traces/make.py [NAME ...]

Each is a real run of a script in examples/. What describes the machine is then taken out.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq

import traceml
from traceml.format.layout import RANKS_DIR, SUMMARY_JSON, SUMMARY_TEXT
from traceml.format.segments import write_segment
from traceml.recorder.writer.attempts import ATTEMPT_CLAIMS

ROOT = Path(__file__).resolve().parent.parent
# Name: what follows `traceml run`, and the verdict that it must get.
SAMPLES = {
    "healthy": ("examples/leak.py --args --no-leak", "COMPUTE-BOUND"),
    "input_bound": ("examples/quickstart.py", "INPUT-BOUND"),
    "input_fixed": ("examples/quickstart.py --args --cache", "COMPUTE-BOUND"),
    "ddp_straggler": ("examples/ddp.py --nproc-per-node 2 --args --slow-rank 1", "INPUT STRAGGLER"),
    "leak": ("examples/leak.py", "MEMORY CREEP"),
}
MACHINE_SETTINGS = r"^(host|cpu|git|env|gpu)\."
MACHINE_COLUMNS = [
    *("host_used_bytes", "host_total_bytes", "cgroup_used_bytes", "cgroup_limit_bytes"),
    *("host_read_bytes_per_s", "host_write_bytes_per_s", "cpu_limit_cores", "workers_cores"),
]


def command(*words):
    subprocess.run(
        [sys.executable, "-m", "traceml", *map(str, words)],
        cwd=ROOT,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        check=True,
    )


def anonymize(run):
    shutil.rmtree(run / ATTEMPT_CLAIMS, ignore_errors=True)  # they name the host
    for path in (run / RANKS_DIR).glob("*.json"):
        info = json.loads(path.read_text()) | {"host": "node0", "pid": None}
        path.write_text(json.dumps(info, indent=1) + "\n")
    for path in (run / "environment").glob("*.parquet"):
        private = pc.match_substring_regex(pc.field("key"), MACHINE_SETTINGS)
        write_segment(path, "environment", [pq.read_table(path).filter(~private)])
    for path in (run / "system").glob("*.parquet"):
        write_segment(path, "system", [pq.read_table(path).drop_columns(MACHINE_COLUMNS)])
    command("analyze", run, "-o", run / SUMMARY_JSON, "-o", run / SUMMARY_TEXT)


def files_with_paths(run):
    """Files that still hold an absolute path of this machine."""
    paths = {str(path) for path in (ROOT, Path.home(), run.parent, sys.prefix, sys.base_prefix)}
    for file in filter(Path.is_file, run.rglob("*")):
        is_table = file.suffix == ".parquet"
        text = str(pq.read_table(file).to_pydict()) if is_table else file.read_text()
        if any(f"{path}/" in text for path in paths):
            yield file.relative_to(run)


def make(name, folder):
    arguments, expected = SAMPLES[name]
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, name)
        command("run", "--run-dir", run, *arguments.split())
        anonymize(run)
        if found := list(files_with_paths(run)):
            sys.exit(f"{name}: {found[0]} holds a path of this machine.")
        verdict = traceml.load(run).summary()["verdict"]
        if verdict["status"] != expected:
            sys.exit(f"{name}: {verdict['status']} is not {expected}. {verdict['why']}")
        shutil.rmtree(folder / name, ignore_errors=True)
        shutil.copytree(run, folder / name)
    size = sum(file.stat().st_size for file in (folder / name).rglob("*") if file.is_file())
    print(f"{name:15}{expected:17}{size / 1000:.0f} kB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SAMPLES))
    parser.add_argument("--into", type=Path, default=ROOT / "sample_traces", metavar="FOLDER")
    args = parser.parse_args()
    if unknown := set(args.names) - set(SAMPLES):
        parser.error(f"no sample called {unknown.pop()}; choose from {', '.join(SAMPLES)}")
    for name in args.names or SAMPLES:
        try:
            make(name, args.into)
        except subprocess.CalledProcessError as error:
            sys.exit(f"{name}: {error}\n{error.stderr.decode()}")


if __name__ == "__main__":
    main()

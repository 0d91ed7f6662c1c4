"""The summary of the run that this process is recording.

The analyzer runs in a child process, so its threads and memory never enter the training process.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import traceml

# Far longer than any analysis, so only a hung folder gets here.
_TIMEOUT_S = 300
# The child finds this package even where only the script's own sys.path had it.
_CHILD = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from traceml.launcher.snapshot import main; main(*sys.argv[2:])"
)
_FLAT_SECTIONS = ("run", "verdict", "step_time", "ranks", "memory", "system", "gpu")
_NOT_FLAT = ("sql", "diagnosis")


def final_summary(print_text: bool = False) -> dict[str, Any] | None:
    """The summary of all ranks as of now: the object that `final_summary.json` holds.

    Call it on any rank, during training or after `finish()`. It issues no collective, and waits a
    few seconds at most for other ranks' last steps. It returns None if TraceML is disabled, and
    None with a warning if there is nothing to summarize.
    """
    from traceml.recorder import process
    from traceml.recorder.switches import is_disabled

    if is_disabled():
        return None
    process.flush()
    recording = process.last()
    if recording and recording.writer.has_started and not recording.run_dir:
        _warn("this process has no files in the run directory")
        return None
    run_dir = (recording and recording.run_dir) or os.environ.get("TRACEML_RUN_DIR")
    if not run_dir:
        _warn("nothing has been recorded. Call traceml.init() before training")
        return None
    answer = _analyze(Path(run_dir))
    if answer is None:
        return None
    if print_text:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(answer["text"].encode(encoding, "backslashreplace").decode(encoding), end="")
    from traceml.analyzer.report.html import SummaryDict

    return SummaryDict(answer["summary"])


def flat_summary(summary: Mapping[str, Any] | None = None) -> dict[str, float | str]:
    """A summary as one level of numbers and strings, for W&B, MLflow or TensorBoard.

    Keys are paths in the summary, such as `traceml/step_time/phases/input/share`. Without an
    argument it flattens `final_summary()`, and is empty where that is None.
    """
    summary = (final_summary() if summary is None else summary) or {}
    return dict(_leaves("traceml", {name: summary.get(name) for name in _FLAT_SECTIONS}))


def _leaves(path: str, value: object) -> Iterator[tuple[str, float | str]]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            if name not in _NOT_FLAT:
                # MLflow refuses other characters, and users name their own phases.
                key = "".join(c if c.isalnum() or c == "-" else "_" for c in name)
                yield from _leaves(f"{path}/{key}", inner)
    elif isinstance(value, bool):
        yield path, int(value)
    elif isinstance(value, int | float | str):
        yield path, value


def _analyze(run_dir: Path) -> dict[str, Any] | None:
    root = Path(traceml.__file__).parent.parent
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _CHILD, root, run_dir, str(os.getpid())],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_S,
            # Out of reach of the job's signals, and not mistaken for one of its loader workers.
            start_new_session=True,
        )
        # The last line, because a sitecustomize may print too.
        answer: dict[str, Any] = json.loads(done.stdout.rstrip().rpartition(b"\n")[2])
    except OSError as error:
        _warn(f"could not start the analyzer: {error}")
    except subprocess.TimeoutExpired:
        _warn(f"reading {run_dir} took over {_TIMEOUT_S} s")
    except ValueError:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        _warn(said or f"the analyzer ended with code {done.returncode}")
    else:
        return answer
    return None


def _warn(reason: str) -> None:
    print(f"traceml: no summary: {reason.rstrip('.')}.", file=sys.stderr)

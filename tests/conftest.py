import os
import signal
from pathlib import Path

import pytest

from tests.processes import ROOT

pytest_plugins = ["tests.screens"]


@pytest.fixture(scope="session", autouse=True)
def jobs_start_with_default_signals():
    """`nohup` and `&` ignore these. A child inherits an ignored signal, but not a handler."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session")
def shared_data():
    """Public traces with known answers. They are not part of this repository."""
    path = Path(os.environ.get("TRACEML_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not path.is_dir():
        pytest.skip(f"no public test traces at {path}; set TRACEML_TEST_DATA")
    return path

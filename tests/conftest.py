import os
from pathlib import Path

import pytest

from tests.processes import ROOT


@pytest.fixture(scope="session")
def shared_data():
    """Public traces with known answers. They are not part of this repository."""
    path = Path(os.environ.get("TRACEML_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not path.is_dir():
        pytest.skip(f"no public test traces at {path}; set TRACEML_TEST_DATA")
    return path

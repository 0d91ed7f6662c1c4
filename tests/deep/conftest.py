import pytest
import torch

import traceml


@pytest.fixture
def recording(tmp_path, monkeypatch, swallowed, seals_here):
    """Starts a recording. Calling the result finishes it and gives the run."""
    monkeypatch.delenv("TRACEML_DISABLED", raising=False)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    traceml.init(run_dir=tmp_path / "run")

    def finish():
        traceml.finish()
        return traceml.load(tmp_path / "run")

    yield finish
    traceml.finish()
    torch.set_num_threads(threads)

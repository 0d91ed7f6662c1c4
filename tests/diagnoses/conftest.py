import itertools

import pytest

from tests.build import step_rows, write_run
from traceml.analyzer.analyze import analyze_database
from traceml.analyzer.diagnoses import Thresholds
from traceml.analyzer.run import Run, open_database

_QUERIES_RUN = set()


class Report:
    """An analysis, after checking what has to hold of every one."""

    def __init__(self, path, thresholds):
        database = open_database([path], None)
        self.summary = analyze_database(database, thresholds=thresholds).summary
        self.findings, self.verdict = self.summary.findings, self.summary.verdict
        self.ledger = {entry.name: entry.seconds for entry in self.summary.ledger}
        self.warnings = [(f.status, f.cause) for f in self.findings if f.severity != "info"]
        self.said = (self.verdict.status, self.verdict.cause)
        self._run = Run(database)
        for finding in self.findings:
            if finding.sql not in _QUERIES_RUN:
                assert len(self._run.sql(finding.sql)) or not self.summary.run.steps, finding.sql
                _QUERIES_RUN.add(finding.sql)
            for text in (finding.why, finding.next):
                assert text.endswith(".") and len(text) < 260 and "None" not in text, text
        time = self.summary.step_time
        lost_s = sum(f.lost_s or 0 for f in self.findings if f.status != "HANG")
        assert lost_s <= time.steps * (time.max_ms or 0) / 1e3

    def evidence(self):
        return self._run.sql(self.verdict.sql)

    def only(self, status):
        (finding,) = [finding for finding in self.findings if finding.status == status]
        return finding


@pytest.fixture
def report():
    return lambda path: Report(path, Thresholds())


@pytest.fixture
def diagnosed(tmp_path):
    """Build a run as tests.build does, and diagnose it. `tables` holds its other tables."""
    numbers = itertools.count()

    def build(*shape, rows=None, info=None, environment=None, tables=None, thresholds=None, **plan):
        path = tmp_path / str(next(numbers))
        rows = step_rows(*shape, **plan) if rows is None else rows
        write_run(path, rows, info=info, environment=environment, **(tables or {}))
        return Report(path, thresholds or Thresholds())

    return build

"""Every way to look at a damaged copy of a real run says what it leaves out."""

import json
import os
import shutil

import pytest

from tests.processes import ROOT
from tests.scenes import command
from traceml.analyzer.analyze import analyze
from traceml.analyzer.report.formats import render


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    run = tmp_path_factory.mktemp("damaged") / "run"
    shutil.copytree(ROOT / "sample_traces" / "ddp_straggler", run)
    for segment in run.glob("steps/a0-r1-*"):
        segment.unlink()
    for segment in run.glob("system/a0-r0-*"):
        segment.write_bytes(segment.read_bytes()[:100])
    (run / "steps" / os.fsdecode(b"caf\xe9\x1b[2J")).touch()
    return run


def says_all(text):
    words = " ".join(text.split())
    told = ("system/a0-r0-", "recorded steps of rank 1", "1 stray file")
    return all(part in words for part in told) and "\x1b" not in text


@pytest.mark.filterwarnings("error::UserWarning")  # it would be said twice
@pytest.mark.parametrize("words", [("sql", "-q", "select count(*) from steps"), ("export",)])
def test_commands_without_a_report_say_it_on_standard_error(damaged, words, capsys):
    command(*words, damaged)
    printed = capsys.readouterr()
    assert printed.out
    assert says_all(printed.err)


def test_every_report_says_it_and_the_page_does_so_above_the_verdict(damaged):
    analysis = analyze(damaged)
    for name in ("text", "json", "markdown", "html"):
        assert says_all(render(analysis, name)), name
    page = render(analysis, "html")
    assert page.index("Incomplete data") < page.index('id="verdict"')


def test_json_keeps_any_name_and_holds_nothing_that_a_terminal_obeys(hostile):
    text = render(analyze(hostile), "json")
    assert text.isascii()
    assert json.loads(text)["run"]["name"] == hostile.name

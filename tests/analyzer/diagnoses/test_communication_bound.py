import polars as pl
import pytest

from tests.analyzer.diagnoses.plans import TABLE, on
from tests.build import step_rows


def test_communication_is_what_the_last_rank_pays(diagnosed):
    assert not diagnosed(100, 4, collective_ms=10).warnings
    found = diagnosed(100, 4, collective_ms=50)
    assert found.warnings == [("COMMUNICATION-BOUND", "collectives")]
    assert found.verdict.lost_s == pytest.approx(0.05 * 99)


def test_a_verdict_from_some_of_the_ranks_says_so(diagnosed):
    rows = step_rows(100, 4, forward=on([3], 130, 30)).filter(pl.col("rank") < 3)
    found = diagnosed(rows=rows, info={"world_size": 4})
    assert found.said == ("COMMUNICATION-BOUND", None)
    assert "a slower rank" in found.verdict.why and "3 of 4 ranks" in found.verdict.why
    assert found.only("INSUFFICIENT DATA").cause == "ranks"


@pytest.mark.parametrize(
    ("info", "cause"), [({}, "collectives"), (TABLE | {"world_size": None}, None)]
)
def test_a_complete_job_of_one_rank_has_no_slower_rank(diagnosed, info, cause):
    found = diagnosed(sync=50, info=info)
    assert found.warnings == [("COMMUNICATION-BOUND", cause)]
    assert "slower" not in found.verdict.why + found.verdict.next

import csv
import io
import json

import duckdb
import pytest

from traceml import TraceMLError
from traceml.analyzer.report.query_results import WRITERS


def written(format, query):
    WRITERS[format](duckdb.connect().sql(query), file := io.StringIO())
    return file.getvalue()


def test_csv_keeps_numbers_and_quotes_and_guards_text():
    query = """select -1.5 as "=a", 'b,"c' as b, '-1' as b, null as n, e'x\\ry' as r, [1, 2] as l"""
    assert list(csv.reader(io.StringIO(written("csv", query)))) == [
        ["'=a", "b", "b", "n", "r", "l"],
        ["-1.5", 'b,"c', "'-1", "", "x\ry", "[1, 2]"],
    ]
    assert written("csv", "select null as n") == 'n\n""\n'


def test_a_result_of_many_batches_is_whole_and_in_order():
    query = "select range as n, interval 3 day as span from range(25000) order by n desc"
    assert written("csv", query).splitlines()[1:] == [f"{n},3 days" for n in range(25000)][::-1]
    rows = [{"n": n, "span": "3 days"} for n in range(25000)]
    assert json.loads(written("json", query)) == rows[::-1]


def test_a_query_that_fails_after_its_first_rows_gets_a_message():
    with pytest.raises((TraceMLError, duckdb.Error), match="late"):
        written("csv", "select if(range < 900000, 1, error('late')) from range(1000000)")

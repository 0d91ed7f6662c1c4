"""TRANSFER-BOUND: copies to the GPU hold up the step."""

from collections.abc import Iterator

from traceml.analyzer.diagnoses.evidence import sql
from traceml.analyzer.diagnoses.evidence.budget import Budget
from traceml.analyzer.diagnoses.evidence.run import Evidence, sentences
from traceml.analyzer.result import Finding


def host_to_device(run: Evidence, budget: Budget) -> Iterator[Finding]:
    ms = budget.has("h2d")
    if not run.matters(ms):
        return
    budget.take(ms, "h2d")
    what = f"Copies to the GPU take {run.part(run.mean['h2d'])}."
    smaller = "Send less, such as uint8 images that are converted on the GPU."
    if run.is_set("loader.pin_memory"):
        advice = f"Copy the next batch on a side stream with non_blocking=True. {smaller}"
    else:
        advice = f"Use pin_memory=True in the DataLoader and copy with non_blocking=True. {smaller}"
    yield run.loss(
        "TRANSFER-BOUND",
        "host_to_device",
        ms,
        sentences(what, run.beside_mean("h2d", ms, ())),
        advice,
        location=run.location("h2d"),
        sql=sql.mean_step("h2d"),
        phase="h2d",
    )

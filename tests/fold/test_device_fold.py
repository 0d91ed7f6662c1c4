"""The same log on a GPU's clock."""

from tests.fold.logs import MS, TRAIN, timed
from traceml.recorder import device_fold
from traceml.recorder.device_fold import DeviceFold
from traceml.recorder.events import MARK, Mark
from traceml.recorder.fold import Fold


def marked(steps):
    """The log, and its marks. The device has passed none of them."""
    log, marks = timed([]), []
    events = iter(timed(TRAIN * steps)[len(log) :])
    for event in zip(events, events, events, strict=True):
        marks.append(Mark(event[2]))
        log += [MARK, marks[-1], 0, *event]
    return log, marks


def device_ms(fold):
    rows = fold.rows(fold.take(10**6))
    return {row[0]: sum(row[1]) // MS for kind, row in rows if kind == "device"}


def test_a_step_has_device_times_once_all_of_its_marks_are_passed_and_only_then():
    log, marks = marked(6)
    fold = DeviceFold(Fold(0))
    fold.extend(log)
    for mark in marks[:15]:
        mark.ns = 2 * mark.host_ns
    assert device_ms(fold) == {1: 70}  # step 0 began before the first mark
    marks[20].is_lost = True
    for mark in marks[15:]:
        mark.ns = 2 * mark.host_ns
    assert device_ms(fold) == {2: 70, 4: 70, 5: 70}


def test_the_log_of_a_hung_device_does_not_pile_up(monkeypatch):
    monkeypatch.setattr(device_fold, "MAX_BACKLOG", 300)
    fold = DeviceFold(Fold(0))
    for _ in range(100):
        fold.extend(marked(5)[0])
        assert device_ms(fold) == {}
        assert len(fold._backlog) < 300

import pytest


@pytest.mark.parametrize(
    ("name", "cause", "ranks", "published"),
    [("slow_rank", "persistent", (0,), 1.97), ("slow_stage", "group", (6, 7), 1.18)],
)
def test_megatron_gives_the_published_culprits(shared_data, report, name, cause, ranks, published):
    found = report(shared_data / "megatron" / f"{name}.csv")
    assert found.warnings == [("COMPUTE STRAGGLER", cause)] and found.verdict.ranks == ranks
    assert found.verdict.speedup == pytest.approx(published, rel=0.15)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("batch_schedule", [("step_change", 709), ("step_change", 1416)]),
        ("growing_window", [("gradual", None)]),
    ],
)
def test_nanogpt_gives_its_changes_and_no_others(shared_data, report, name, changes):
    found = report(shared_data / "nanogpt" / f"{name}.csv")
    assert [(f.cause, f.onset_step) for f in found.findings if f.status == "SLOWDOWN"] == changes


def test_a_profile_shows_the_stall_of_every_fourth_step(shared_data, report):
    found = report(shared_data / "profiler" / "param" / "resnet_no_step_marks.json.gz")
    assert (found.said, found.verdict.period_steps) == (("INPUT-BOUND", "recurring_stalls"), 4)

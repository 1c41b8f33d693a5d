"""Time saved counts only what was measured, and nothing twice."""

import pytest

from cachectl.runs.stats import kernel_stats, total_of
from tests.support import FIXTURES, cachectl


def event(name, id, process="a", **fields):
    return {"event": name, "id": id, "process": process, "name": "scale", **fields}


TUNING, WINNER = event("hit", "t", build_seconds=10), event("hit", "k", build_seconds=2, built_for="t")


@pytest.mark.parametrize(
    ("events", "saved", "without_figure"),
    [
        ([TUNING, WINNER], 10, 0),  # the tuning's time includes its winner's
        ([WINNER], 2, 0),
        ([TUNING, TUNING | {"process": "b"}], 10, 0),
        ([event("tuned", "t", "b", seconds=10), TUNING], 0, 0),  # it was built in this very run
        ([TUNING, event("hit", "old")], 10, 1),
    ],
)
def test_time_saved(events, saved, without_figure):
    figures = total_of(kernel_stats(events))
    assert (figures["seconds_saved"], figures["hits_without_figure"]) == (saved, without_figure)


def test_time_spent_counts_a_candidate_only_outside_its_tuning():
    events = [
        event("compiled", "k", seconds=2, candidate=True, in_tuning=True),
        event("tuned", "t", seconds=10, in_tuning=False),
        event("compiled", "validated", seconds=3, candidate=True, in_tuning=False),
    ]
    assert total_of(kernel_stats(events))["seconds_spent"] == 13


def test_logs_of_release_0_1_say_that_the_saving_is_unknown(monkeypatch, tmp_path):
    (tmp_path / "runs").symlink_to(FIXTURES / "formats/runs-v1")
    monkeypatch.setenv("CACHECTL_STORE", str(tmp_path))
    found = cachectl("stats", "--json").json
    assert found["hits"] == found["hits_without_figure"] > 0 and found["seconds_spent"] > 0
    assert "Time saved is unknown" in cachectl("stats").out

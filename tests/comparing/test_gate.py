"""`diff --fail-if-slower`, and what it says beside a slowdown."""

import pytest

from cachectl import Store
from tests.comparing.support import write_log, write_tuning
from tests.support import cachectl, one


@pytest.fixture
def base(tmp_path):
    return write_tuning(tmp_path / "a", "scale", 4096, {64: 1.0, 128: 2.0})


def gate(a, b, *options, limit="10%", code=0):
    return cachectl("diff", a, b, "--fail-if-slower", limit, *options, code=code)


@pytest.mark.parametrize(("latency", "code"), [(0.5, 0), (1.1, 0), (1.11, 3)])
def test_only_a_slowdown_beyond_the_limit_fails(base, tmp_path, latency, code):
    other = write_tuning(tmp_path / "b", "scale", 4096, {64: 3.0, 128: latency})
    found = gate(base, other, "--json", code=code).json
    assert (found["gate"]["verdict"], found["gate"]["timed"]) == ("slower" if code else "passed", 1)


def test_a_slowdown_that_fails_is_listed_even_below_the_threshold(base, tmp_path):
    other = write_tuning(tmp_path / "b", "scale", 4096, {64: 1.05})
    outcome = gate(base, other, "--threshold", "50%", limit="2%", code=3)
    assert "(1.05x)" in outcome.out and "scale takes 1.05 times as long" in outcome.err
    assert "not compared: code, compiler, registers, GPU" in outcome.out


def test_a_gate_that_compared_nothing_does_not_pass(base, tmp_path):
    (tmp_path / "empty").mkdir()
    copy = write_tuning(tmp_path / "copy", "scale", 4096, {64: 1.0, 128: 2.0})
    other_shape = write_tuning(tmp_path / "other", "scale", 512, {64: 9.0})
    for other in (base, copy, other_shape, tmp_path / "empty"):
        assert gate(base, other, "--json", code=125).json["gate"]["verdict"] == "undecided"
    assert "scael" in gate(base, copy, "--name", "scael", code=1).err


def test_a_run_that_was_not_hooked_is_the_last_run_and_fails_the_gate(base):
    write_log(base, "earlier", "process")
    cachectl("run", "--root", base, "--", "true")
    assert Store(base).report()["processes"] == 0 and Store(base).report("run:last~1")["run"] == "earlier"
    cachectl("diff", base, "run:last", "--root", base, "--fail-if-slower", "10%", code=125)


@pytest.mark.parametrize("name", ["earlier", "ear", "last~1", "run:last~1", "run:earlier"])
def test_a_run_has_the_same_names_in_every_command(base, name):
    tuning = one(base, "triton-autotune")
    write_log(base, "earlier", "process", (1, "hit", {"id": tuning.id, "kind": tuning.kind}))
    cachectl("run", "--root", base, "--", "true")
    assert cachectl("report", name, "--root", base, "--json").json["run"] == "earlier"
    assert [e["id"] for e in cachectl("ls", "--used-by", name, "--root", base, "--json").json] == [tuning.id]


def test_shapes_on_one_side_only_are_named(base, tmp_path):
    other = write_tuning(tmp_path / "b", "scale", 4096, {64: 1.01})
    write_tuning(other, "new_kernel", 4096, {64: 5.0})
    assert "Not compared, since it is only in B: new_kernel" in gate(base, other).out
    assert "is only in A: `new_kernel`" in gate(other, base, "--markdown").out


def test_real_contention_fails_with_the_changed_winner_named(corpus):
    found = Store().diff(corpus / "gpu", corpus / "gpu-contended", "main", fail_if_slower=0.1)
    assert [[cause.kind for cause in change.causes][:1] for change in found.gate.slower] == [[], ["winner"]]


def test_another_compiler_is_a_cause(corpus):
    found = Store().diff(corpus / "history/tilelang-0.1.11", corpus / "history/tilelang-0.1.16", "relu")
    assert ("compiler", "tilelang 0.1.11", "tilelang 0.1.16") in found.changed[0].causes


def test_two_entries_show_their_resources_and_another_stage(corpus):
    a, b = (one(corpus / "gpu", "tilelang-kernel", name) for name in ("scale_rows", "main"))
    pair = ("diff", a.id[:8], b.id[:8], "--root", corpus / "gpu")
    (change,) = cachectl(*pair, "--json").json["changed"]
    assert f"registers  {change['a']['registers']} -> {change['b']['registers']}" in cachectl(*pair).out
    assert "+++ b/main" in cachectl(*pair, "--stage", "host_kernel").out


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("live live --fail-if-slower 10", 2, "write --fail-if-slower as 15% or 0.15"),
        ("live live --fail-if-slower 10% --check", 2, "choose one"),
        ("run: live", 2, "name a run"),
        ("run:nightly", 1, "no run is called 'nightly'"),
        ("run:last~1 run:last", 1, "has the logs of 1 run"),
        ("0123abcd live", 1, "give two ids"),
        ("live --source ttgir", 1, "--stage ttgir"),
    ],
)
def test_bad_input_names_its_cause(base, arguments, code, message):
    write_log(base, "only", "host-1-a")
    assert message in cachectl("diff", *arguments.split(), "--root", base, code=code).err


def test_damaged_choices_in_a_log_are_skipped(base):
    choice = {"kernel": "m::scale", "key": "[1]", "record": {"kwargs": {"BLOCK": 64}}, "latency_ms": 2.0}
    damaged = [None, [], choice | {"record": 3}, choice | {"key": None}]
    odd = choice | {"key": "[2]", "latency_ms": "fast", "timings": [7], "gpu": 1, "kernel_id": []}
    write_log(base, "job", "host-1-a", *((1, "chose", {"choice": each}) for each in [*damaged, choice, odd]))
    assert {entry.latency_ms for entry in Store(base).ls(state="run:job")} == {2.0, None}

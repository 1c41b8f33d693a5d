import json
from datetime import timedelta

import pytest

from cachectl import Entries, NoMatch, Selector, Store, UsageError
from tests.support import age


@pytest.mark.slow
def test_methods_take_entries_and_lists(root):
    store = Store(root)
    tunings = store.ls(Selector(kind="triton-autotune"))
    assert store.ls(tunings) == store.ls(iter(tunings)) == tunings
    assert store.ls(tunings[0]) == [store.show(tunings[0]).entry._replace(digest=None, stamp=None)]
    assert len(store.ls(["scale_rows", *tunings])) == 7
    assert store.verify(entry for entry in tunings).checked == 2
    assert store.diff(*tunings).changed[0].what == ["config", "latency"]
    assert {entry.id for entry in store.prune(tunings).remove} == {entry.id for entry in tunings}
    with pytest.raises(NoMatch, match=min(entry.id for entry in tunings)[:8]):
        store.verify(["scale_rows", *tunings])


def test_an_empty_list_selects_nothing(root):
    store = Store(root)
    assert store.ls([]) == [] and store.prune([]).remove == store.prune([], max_size=0).remove == []
    for check_or_change in (store.invalidate, store.verify):
        with pytest.raises(NoMatch, match="an empty list"):
            check_or_change([])
    assert len(store.ls()) == 73


def test_what_cannot_select_is_named(corpus):
    store = Store(corpus / "gpu")
    entry = store.ls()[0]
    for call, message in (
        (lambda: store.ls([7]), "not by 7"),
        (lambda: store.ls(7), "not by 7"),
        (lambda: Selector(entry), "plain list"),
        (lambda: store.diff(entry, "live"), "two states or two entries"),
        (lambda: Selector(older_than=timedelta(days=-1)), "negative"),
    ):
        with pytest.raises(UsageError, match=message):
            call()


def test_ages_may_be_timedeltas(root):
    store = Store(root, timeout=timedelta(minutes=1))
    age(root / "triton", 3650 * 86400)
    plan = store.prune(Selector(older_than=timedelta(days=3650)), history=timedelta(days=1))
    assert {entry.family for entry in plan.remove} == {"triton"}
    assert (plan.detail, store.timeout) == ("--older-than 315360000s", 60)


@pytest.mark.slow
def test_results_print_briefly_and_convert_to_arrow(root):
    store = Store(root)
    entries, snapshot = store.ls(), store.snapshot("before")
    details = store.show(next(entry for entry in entries if entry.kind == "triton-autotune"))
    plan, diff, checked = store.invalidate("main"), store.diff("before"), store.verify()
    kernel = store.show(store.ls(Selector("scale_rows", kind="tilelang-kernel"))[0])
    for result in (entries[0], details, plan, diff, checked, snapshot, store.log(), kernel):
        assert len(repr(result)) < 200, repr(result)
    assert repr(entries).endswith("... and 63 more]") and len(repr(entries)) < 1200
    assert repr(plan) == "<Plan operation='invalidate' remove=[34] notes=[1] applied=True>"

    table = entries.to_arrow()
    assert set(table.column_names) >= entries[0].to_json().keys()
    assert [row and json.loads(row) for row in table["config"].to_pylist()] == [e.config for e in entries]
    assert Entries().to_arrow().schema == table.schema
    assert plan.to_arrow()["change"].to_pylist() == ["remove"] * 34
    assert (
        diff.to_arrow().select(["change", "id_b"]).to_pylist() == [{"change": "removed", "id_b": None}] * 34
    )
    assert details.to_arrow()["latency_ms"].to_pylist() == [each.latency_ms for each in details.candidates]
    assert checked.to_arrow().num_rows == len(checked.problems) == 4
    assert store.kernels("scale_rows").to_arrow()["entries"].to_pylist() == [5]
    assert store.log().to_arrow()["operation"].to_pylist() == ["invalidate", "snapshot"]


def test_a_diff_as_a_table_has_both_sides(corpus):
    row = Store(corpus / "gpu").diff("live", corpus / "gpu-contended", "main").to_arrow().to_pylist()[0]
    assert (row["change"], row["ratio"]) == ("changed", row["latency_ms_b"] / row["latency_ms_a"])

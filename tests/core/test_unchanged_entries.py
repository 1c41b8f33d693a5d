"""An entry that the other side has too is hashed, but not examined again. No damage may escape that way."""

import os
from pathlib import Path

import pytest

from cachectl import Store
from cachectl.formats.base import memo
from cachectl.formats.base.directories import DirectoryFormat
from cachectl.store import facts, index
from tests.support import cachectl, digests, one


@pytest.fixture
def shared(corpus, tmp_path, monkeypatch):
    """A root with a trusted index, and the bundle `all.parquet` and the remote `shared` of its entries."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(index, "MINIMUM_ENTRIES", 1)
    monkeypatch.setattr(memo, "SETTLE_NS", 0)
    store = Store(tmp_path / "root")
    store.import_([corpus / "gpu", corpus / "gpu-nested"], take_all=True)
    store.export("all.parquet")
    store.push("shared", take_all=True)
    return tmp_path / "root"


def test_copies_are_not_read_in_full_and_come_out_as_if_they_were(shared, monkeypatch):
    live, others = Store(shared).live(), Store(shared).ls(state="all.parquet")
    examined = live.with_digests(live.entries())
    monkeypatch.setattr(DirectoryFormat, "_read", lambda *_: pytest.fail("an entry was examined"))
    assert sorted(live.with_digests(live.entries(), others)) == sorted(examined)
    store = Store(shared)
    assert store.push("shared", take_all=True).is_empty and store.pull("shared", take_all=True).is_empty
    cachectl("diff", "all.parquet", "--check", "--root", shared)


@pytest.mark.parametrize(
    "kind, pattern", [("triton-kernel", "*.cubin"), ("tilelang-kernel", "*.so"), ("inductor-graph", "*")]
)
def test_damage_that_keeps_sizes_and_times_is_still_repaired_by_a_pull(shared, kind, pattern):
    sound, entry = digests(shared), one(shared, kind)
    file = next(Path(entry.path).glob(pattern))
    before = file.stat()
    file.write_bytes(bytes(before.st_size))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [new.id for _, new in Store(shared).pull("shared", take_all=True).replace] == [entry.id]
    assert digests(shared) == sound


def test_a_copy_that_contradicts_its_recorded_checksums_is_replaced(shared):
    entry, cache = one(shared, "triton-kernel"), Store(shared).locations.cache("triton")
    (journal_key,) = facts.load_checksums(cache, [entry])
    facts.record_checksums(cache, [(journal_key, f"{'0' * 16} {entry.name}.cubin")])
    assert [new.id for _, new in Store(shared).pull("shared", take_all=True).replace] == [entry.id]
    assert Store(shared).verify().problems == []

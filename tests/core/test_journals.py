"""Facts are found without reading them all, and go when their entries have gone."""

import builtins
import errno
import io
import json
import os
import shutil
import threading
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cachectl import Store
from cachectl.formats.base import database
from cachectl.model.entry import entry_id
from cachectl.store import facts, locks
from cachectl.store.facts import journal, upkeep
from cachectl.store.facts.journal_lookup import Lookup
from tests.support import cachectl, database_of, one, tree

SUBJECTS = [entry_id("kind", str(number))[:32] for number in range(6)]
UPDATE = st.tuples(
    st.builds("{}/{}".format, st.sampled_from(SUBJECTS), st.sampled_from("ab")),
    st.none() | st.dictionaries(st.sampled_from(["call", "other"]), st.sampled_from(["x", "xy", "z"])),
)


@settings(deadline=None, max_examples=60, suppress_health_check=list(HealthCheck))
@given(
    steps=st.lists(st.lists(UPDATE, min_size=1) | st.sampled_from(["compact", "delete", "tear"]), max_size=12)
)
@pytest.mark.slow
def test_a_lookup_agrees_with_a_plain_table_whatever_happens_to_the_file(tmp_path_factory, steps):
    path = tmp_path_factory.mktemp("journal") / "facts.jsonl"
    lookup, table = Lookup(str(path)), {}
    for step in steps:
        if isinstance(step, list):
            journal.append(str(path), step)
            for key, values in step:
                table[key] = table.get(key, {}) | (values or {})
                table.pop(key) if values is None else None
        elif step == "delete":
            path.unlink(missing_ok=True)
            table = {}
        elif path.exists():
            journal.compact(str(path)) if step == "compact" else path.write_bytes(path.read_bytes() + b'["12')
        assert journal.load(str(path)) == table
        for subject in SUBJECTS:
            assert lookup.about(subject.encode()) == {k: v for k, v in table.items() if k.startswith(subject)}
        assert set(lookup.keys_with("x")) >= {
            key for key, values in table.items() if values.get("call") == "x"
        }


def test_a_file_made_again_with_the_same_inode_and_ending_is_read_anew(tmp_path):
    path, (first, last) = tmp_path / "facts.jsonl", SUBJECTS[:2]
    lookup = Lookup(str(path))
    for value in "xz":
        path.write_bytes(b"")
        journal.append(str(path), [(f"{first}/a", {"other": value}), (f"{last}/a", {"call": "-" * 100})])
        assert lookup.about(first.encode()) == {f"{first}/a": {"other": value}}


@pytest.mark.slow
def test_a_lookup_reads_a_small_part_of_a_large_file(tmp_path):
    def bytes_read():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    path = str(tmp_path / "facts.jsonl")
    keys = [f"{entry_id('kind', str(number))[:32]}/mark" for number in range(20_000)]
    journal.append(path, ((key, {"call": key[:16], "series": "one", "padding": "-" * 300}) for key in keys))
    journal.compact(path)
    before, lookup = bytes_read(), Lookup(path)
    assert lookup.keys_with(keys[777][:16]) == [keys[777]] and list(
        lookup.about(keys[777][:32].encode())
    ) == [keys[777]]
    assert bytes_read() - before < os.path.getsize(path) / 20
    assert len(lookup.keys_with("one")) == journal.KEYS_PER_VALUE


@pytest.mark.slow
def test_lines_appended_beside_compactions_are_all_kept(tmp_path):
    path = str(tmp_path / "facts.jsonl")
    keys = [f"{entry_id('kind', str(number))[:32]}/mark" for number in range(300)]
    journal.append(path, [(keys[0], {"n": 1})])
    writer = threading.Thread(target=lambda: [journal.append(path, [(key, {"n": 1})]) for key in keys])
    with locks.hold(str(tmp_path), journal.LOCK):
        writer.start()
        while writer.is_alive():
            journal.compact(path)
    assert sorted(journal.load(path)) == sorted(keys)


def noted(root, family):
    return len(journal.load(Store(root).locations.cache(family).shared(facts.FACTS)))


def test_facts_of_entries_that_were_deleted_by_other_means_are_dropped(seeded):
    cache, kept = Store(seeded).locations.cache("tilelang"), Store(seeded).ls("scale_rows")
    for entry in Store(seeded).ls():
        if entry.family == "tilelang" and entry not in kept:
            shutil.rmtree(entry.path)
    upkeep.tidy(cache)
    assert noted(seeded, "tilelang") == len(kept) and Store(seeded).ls("scale_rows") == kept
    assert len(journal.load(cache.shared(facts.CHECKSUMS))) == len(kept)


@pytest.mark.parametrize("job_adds_one", [False, True])
def test_a_sweep_lists_the_cache_again_only_if_a_job_adds_an_entry(seeded, monkeypatch, job_adds_one):
    cache, entry = Store(seeded).locations.cache("triton"), one(seeded, "triton-kernel")
    listings, list_subjects, aside = [], upkeep._subjects, seeded / "aside"
    os.rename(entry.path, aside)

    def list_beside_a_job(cache):
        listings.append(list_subjects(cache))
        if job_adds_one and aside.exists():
            os.rename(aside, entry.path)
            facts.record_checksums(cache, [(f"{entry.id[:32]}/new", "sums")])
        return listings[-1]

    monkeypatch.setattr(upkeep, "_subjects", list_beside_a_job)
    upkeep.tidy(cache, force=True)
    assert len(listings) == 1 + job_adds_one
    assert bool(facts.load_checksums(cache, [entry])) == job_adds_one


def test_prune_drops_them_too_and_keeps_those_of_every_kind_of_live_entry(seeded):
    shutil.rmtree(one(seeded, "triton-kernel").path)
    facts.record(
        Store(seeded).locations.cache("flaggems"), [(one(seeded, "flaggems-config"), {"function": "f"})]
    )
    before, count = Store(seeded).ls(), noted(seeded, "triton")
    cachectl("prune", "--root", seeded, "--leftovers", "-y")
    assert (Store(seeded).ls(), noted(seeded, "triton")) == (before, count - 1)


def test_a_released_journal_full_of_dead_lines_shrinks(root):
    cache, kernel = Store(root).locations.cache("triton"), one(root, "triton-kernel")
    lines = [[f"{entry_id('kind', str(number))[:32]}/mark", {"function": "gone"}] for number in range(9000)]
    lines.append([f"{kernel.id[:32]}/{kernel.mark}", {"function": "alive"}])
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    os.makedirs(cache.shared())
    Path(cache.shared(facts.FACTS)).write_text(f'{{"version": 1, "compacted": {len(text)}}}\n{text}')
    assert Store(root).live().find("triton", kernel.key).function == "alive"
    upkeep.tidy(cache)
    assert noted(root, "triton") == 1 and len(Store(root).ls("alive")) == 1


@pytest.mark.parametrize("obstacle", ["import", "unreadable"])
def test_nothing_is_dropped_while_the_entries_cannot_be_told(seeded, obstacle):
    cache = Store(seeded).locations.cache("flaggems")
    if obstacle == "unreadable":
        database_of(seeded).write_bytes(b"no database" * 100)
        upkeep.tidy(cache, force=True)
    else:
        database_of(seeded).unlink()
        with locks.hold(cache.shared(), upkeep.WRITE_LOCK):
            other = threading.Thread(target=upkeep.tidy, args=(cache, True))
            other.start()
            other.join()
    assert noted(seeded, "flaggems") == 16


def test_frameworks_that_share_a_directory_keep_each_others_facts(bundle, tmp_path, monkeypatch):
    for name in ("TRITON_CACHE_DIR", "TILELANG_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "both"))
    Store().import_(bundle)
    before = Store().ls()
    upkeep.tidy(Store().locations.cache("triton"), force=True)
    assert Store().ls() == before


@pytest.mark.parametrize(
    "name", ["gpu", "history/flaggems-2.2", "history/flaggems-4.2.0", "history/flaggems-5.3.4"]
)
def test_one_row_is_found_as_listed_without_copying_its_database(corpus, name, monkeypatch):
    live = Store(corpus / name).live()
    rows = [entry for entry in live.entries() if entry.family == "flaggems"]
    monkeypatch.delattr(database, "private_copy")
    assert rows and [live.find("flaggems", entry.key) for entry in rows] == rows


@pytest.fixture
def failing_reads(monkeypatch):
    """Makes the files of one name fail as on a bad disk: when opened, or after their first bytes."""

    def fail(name, when):
        class Failing(io.FileIO):
            def readinto(self, buffer):
                if when == "open" or self.tell() > 300:
                    raise OSError(errno.EIO, os.strerror(errno.EIO))
                return super().readinto(memoryview(buffer)[:400])

        def opening(path, mode="r", *arguments, **options):
            if str(path).endswith(name) and mode == "rb":
                return io.BufferedReader(Failing(path))
            return real(path, mode, *arguments, **options)

        real = open
        monkeypatch.setattr(builtins, "open", opening)

    return fail


@pytest.mark.parametrize("when", ["open", "later"])
@pytest.mark.parametrize("name", [facts.FACTS, facts.CHECKSUMS])
def test_a_failed_read_is_not_an_empty_journal(bundle, tmp_path, failing_reads, name, when):
    Store(seeded := tmp_path / "root").import_(bundle, "vector_add")
    cache, before = Store(seeded).locations.cache("triton"), tree(seeded)
    recorded = Path(cache.shared(name)).read_bytes()
    failing_reads(name, when)
    with pytest.raises(OSError):
        journal.compact(cache.shared(name))
    upkeep.tidy(cache, force=True)
    commands = [["verify"], ["snapshot"], ["invalidate", "vector_add"]]
    for command in commands + [["prune", "--unused-for", "1s", "-y"]] * (name == facts.FACTS):
        assert f"{name} (Input/output error)" in cachectl(*command, "--root", seeded, code=1).err
    assert Path(cache.shared(name)).read_bytes() == recorded and tree(seeded) == before


@pytest.mark.parametrize("field", ["compacted", "index"])
def test_compaction_does_not_believe_a_damaged_header(tmp_path, field):
    path, table = tmp_path / "facts.jsonl", {f"{subject}/a": {"call": "x"} for subject in SUBJECTS}
    journal.append(str(path), table.items())
    journal.compact(str(path))
    header, rest = path.read_bytes().split(b"\n", 1)
    path.write_bytes(json.dumps(json.loads(header) | {field: len(rest) - 5}).encode() + b"\n" + rest)
    journal.compact(str(path))
    assert journal.load(str(path)) == table


def test_a_deeply_nested_fact_costs_only_its_own_line(seeded):
    kernel, cache = one(seeded, "triton-kernel"), Store(seeded).locations.cache("triton")
    before = cachectl("ls", "--root", seeded, "--json").json
    with open(cache.shared(facts.FACTS), "a") as file:
        file.write(f'["{kernel.id[:32]}/{kernel.mark}",{{"deep":{"[" * 900 + "]" * 900}}}]\n')
    assert cachectl("ls", "--root", seeded, "--json").json == before

"""FlagGems' SQLite files, while they are in use."""

import fcntl
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager, suppress

import pytest

from cachectl import Selector, Store
from cachectl.formats import FORMATS
from cachectl.machine import mounts
from tests.support import FIXTURES, cachectl, database_of, digests, in_child, one, sql, tree


@contextmanager
def held_by_another_process(path, script):
    program = """if 1:
        import sqlite3, sys
        database = sqlite3.connect(sys.argv[1], isolation_level=None)
        database.executescript(sys.argv[2])
        print(flush=True)
        input()
    """
    with subprocess.Popen(
        [sys.executable, "-c", program, path, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        try:
            yield child
        finally:
            child.kill()


def is_locked(path):
    """Whether this process holds one of SQLite's locks on the file, as another process sees it."""

    def attempt():
        with open(path, "r+b") as file, suppress(BlockingIOError):
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return False
        return True

    return in_child(attempt)


def table_of(entry):
    return '"' + entry.key.split("/")[1] + '"'


@pytest.mark.parametrize("mode", ["IMMEDIATE", "EXCLUSIVE"])
@pytest.mark.slow
def test_a_held_database_is_busy_never_corrupt(seeded, mode):
    before = digests(seeded)
    table = table_of(one(seeded, "flaggems-timings", "mv_kernel"))
    unfinished = f"PRAGMA cache_size=1; BEGIN {mode}; DELETE FROM {table}"
    with held_by_another_process(database_of(seeded), unfinished):
        outcome = cachectl(
            "invalidate", "bmm_kernel", "scale_rows", "--root", seeded, "--timeout", 0.1, code=11
        )
        assert "busy" in outcome.err and "corrupt" not in outcome.err
        assert digests(seeded) == before  # readers still see what was committed
    assert cachectl("invalidate", "bmm_kernel", "--root", seeded, "--json").json["removed"] == 4


def test_rows_that_are_only_in_the_wal(corpus, tmp_path):
    root = shutil.copytree(corpus / "history/flaggems-3.x-wal", tmp_path / "root")
    path, table = database_of(root), table_of(one(root, "flaggems-config", "scale_kernel"))
    with held_by_another_process(path, f"INSERT INTO {table} VALUES ('(7,)', 'BLOCK: 7')"):
        assert len(Store(root).ls()) == 5
    before = tree(root)  # its writer was killed
    assert any(name.endswith("-wal") for name in before)
    Store(root).export(tmp_path / "b.parquet")
    assert len(Store().ls(state=tmp_path / "b.parquet")) == 5 and tree(root) == before
    cachectl("invalidate", "copy2d_kernel", "--root", root)
    assert one(root, "flaggems-config", signature="7").config == {"BLOCK": 7}
    assert sql(path, "PRAGMA journal_mode") == [("wal",)]


def test_a_network_filesystem_is_warned_of(root, tmp_path, monkeypatch):
    (tmp_path / "mounts").write_text(f"/dev/a / ext4 rw 0 0\nserver:/home {root} nfs4 rw 0 0\n")
    monkeypatch.setattr(mounts, "MOUNT_TABLE", str(tmp_path / "mounts"))
    assert "lies on nfs4" in cachectl("status", "--root", root).err


@pytest.mark.slow
def test_rows_merge_into_a_database_that_is_open(seeded, bundle):
    path, table = database_of(seeded), table_of(one(seeded, "flaggems-config", "mv_kernel"))
    with closing(sqlite3.connect(path)) as running:
        inode = path.stat().st_ino
        cachectl("invalidate", "mv_kernel", "--root", seeded)
        assert running.execute(f"SELECT count(*) FROM {table}").fetchall() == [(0,)]
        cachectl("import", bundle, "--root", seeded)
        assert running.execute(f"SELECT count(*) FROM {table}").fetchall() == [(2,)]
        assert path.stat().st_ino == inode


def test_tables_keep_their_columns_and_primary_keys(corpus, seeded):
    query = "SELECT m.name, c.* FROM sqlite_master m, pragma_table_info(m.name) c ORDER BY 1, 2"
    assert sql(database_of(seeded), query) == sql(database_of(corpus / "gpu"), query)


@pytest.mark.parametrize("rule", ["keep", "replace"])
@pytest.mark.slow
def test_a_winner_and_its_timings_come_from_one_side(root, bundle, rule):
    config, timings = (one(root, kind, "amax_kernel") for kind in ("flaggems-config", "flaggems-timings"))
    sql(database_of(root), f"UPDATE {table_of(config)} SET BLOCK_M = 99")
    sql(database_of(root), f"DELETE FROM {table_of(timings)} WHERE key_0 = 512")
    sql(database_of(root), f"UPDATE {table_of(timings)} SET p50 = p50 + 1")
    mine = digests(root)
    cachectl("import", bundle, "--root", root, "--on-conflict", rule)
    assert digests(root) == (mine if rule == "keep" else digests(root, bundle))


def test_a_replaced_winner_takes_its_old_timings_along(root, corpus, tmp_path):
    Store(corpus / "gpu").export(tmp_path / "winners.parquet", Selector(kind="flaggems-config"))
    sql(database_of(root), f"UPDATE {table_of(one(root, 'flaggems-config', 'amax_kernel'))} SET BLOCK_M = 99")
    done = Store(root).import_(tmp_path / "winners.parquet", "amax_kernel", on_conflict="replace")
    assert len(done.replace) == 2 and [entry.kind for entry in done.remove] == ["flaggems-timings"] * 2


def test_a_table_with_other_columns_is_left_alone(root, bundle):
    table = table_of(one(root, "flaggems-config", "amax_kernel"))
    sql(database_of(root), f"DELETE FROM {table}")
    sql(database_of(root), f"ALTER TABLE {table} ADD COLUMN maxnreg INTEGER")
    assert (
        cachectl("import", bundle, "--root", root, "--json").json["reasons"][
            "its table here has other columns"
        ]
        == 2
    )


def test_releases_that_spell_a_table_differently_merge_and_undo(corpus, tmp_path):
    root = shutil.copytree(corpus / "history/flaggems-3.x-columns", tmp_path / "root")
    Store(root).invalidate("scale_kernel")
    assert len(Store(root).import_(corpus / "history/flaggems-4.2.0").add) == 6
    assert len(Store(root).undo().remove) == 6


def test_rows_go_to_the_file_that_the_url_names(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("FLAGGEMS_DB_URL", f"sqlite:///{tmp_path}/my tunings#.sqlite")
    assert cachectl("import", bundle, "--kind", "flaggems", "--json").json["added"] == 16
    assert cachectl("import", bundle, "--kind", "flaggems", "--json").json["skipped"] == 16
    assert {(e.path, e.gpu) for e in Store().ls()} == {(f"{tmp_path}/my tunings#.sqlite", "NVIDIA H200")}


def test_reading_a_database_keeps_the_locks_of_a_job_in_the_same_process(root, tmp_path):
    path = database_of(root)
    with closing(sqlite3.connect(path, isolation_level=None)) as job:
        assert not is_locked(path)
        job.execute("BEGIN IMMEDIATE")
        for source in (path, path.parent, root / "flaggems", root):
            cachectl("export", "--in", source, "--kind", "flaggems", "-o", tmp_path / "b.parquet")
            assert is_locked(path), source
        assert FORMATS["flaggems"].read_whole(str(path)).startswith(b"SQLite") and is_locked(path)


def test_a_database_of_any_name_is_not_opened_as_records(root):
    path = database_of(root).rename(root / "tunings")
    with closing(sqlite3.connect(path, isolation_level=None)) as job:
        job.execute("BEGIN IMMEDIATE")
        assert [family for family in FORMATS if FORMATS[family].recognises(str(path))] == ["flaggems"]
        assert is_locked(path)


@pytest.mark.parametrize(("mode", "locked_file"), [("DELETE", "tunings"), ("WAL", "tunings-shm")])
def test_a_search_keeps_the_locks_of_a_database_of_any_name(corpus, tmp_path, mode, locked_file):
    path = shutil.copy(database_of(corpus / "gpu"), tmp_path / "tunings")
    shutil.copy(FIXTURES / "formats/bundle-v1.parquet", tmp_path / "bundle")
    with closing(sqlite3.connect(path, isolation_level=None)) as job, open(tmp_path / "bundle"):
        job.execute(f"PRAGMA journal_mode={mode}")
        job.execute("BEGIN IMMEDIATE")
        for source, entries in ((path, 16), (tmp_path, 10)):
            assert len(Store().ls(state=source)) == entries
            assert is_locked(tmp_path / locked_file), source


@pytest.mark.parametrize("name", [b"mv_kernel_", b"BLOCK_M", b"CREATE", b"INTEGER"])
@pytest.mark.slow
def test_a_damaged_name_in_a_database_is_reported_and_can_be_set_aside(corpus, tmp_path, name):
    root = shutil.copytree(corpus / "gpu/flaggems", tmp_path / "root/flaggems").parent
    path = database_of(root)
    path.write_bytes(path.read_bytes().replace(name, b"\xff" + name[1:]))
    before = digests(root)
    assert cachectl("verify", "--repair", "--root", root, "--json").json["repair"]["removed"]
    assert not Store(root).verify().problems
    Store(root).undo()
    assert digests(root) == before


@pytest.mark.parametrize("column", ["config", "key"])
def test_a_row_that_is_not_utf8_can_be_set_aside_and_brought_back(corpus, tmp_path, column):
    root = shutil.copytree(corpus / "history/flaggems-2.2", tmp_path / "root")
    table, everything = (
        table_of(one(root, "flaggems-config")),
        "SELECT hex(key), hex(config) FROM {} ORDER BY 1",
    )
    sql(database_of(root), f"UPDATE {table} SET {column} = {column} || CAST(x'ff' AS TEXT) WHERE rowid = 1")
    before = sql(database_of(root), everything.format(table))
    cachectl("verify", "--repair", "--root", root)
    assert not Store(root).verify().problems
    cachectl("undo", "--root", root)
    assert sql(database_of(root), everything.format(table)) == before


def test_a_timing_that_damage_made_nan_is_found_and_its_file_comes_back_whole(corpus, tmp_path):
    root = shutil.copytree(corpus / "history/flaggems-5.0.2", tmp_path / "root")
    infinity, sound = bytes.fromhex("7ff0000000000000"), database_of(root).read_bytes()
    damaged = sound.replace(infinity * 3, infinity * 2 + infinity[:-1] + b"\x01")
    database_of(root).write_bytes(damaged)
    cachectl("verify", "--root", root, code=3)
    Store(root).verify(repair=True)
    assert Store(root).undo().skipped == [] and database_of(root).read_bytes() == damaged

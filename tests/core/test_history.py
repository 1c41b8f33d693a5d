"""Snapshot, log, restore and undo."""

import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from cachectl import NoMatch, Selector, Store
from cachectl.entry import KINDS
from cachectl.formats.folder import Folder
from cachectl.store import locks, snapshots
from tests.support import FIXTURES, cachectl, database_of, digests, one, sql, tree


def files_in(root):
    return {name: data for name, data in tree(root).items() if data is not None and not name.endswith(".db")}


def test_a_second_snapshot_costs_almost_nothing(root):
    size = cachectl("snapshot", "--root", root, "--json").json["size"]
    first = tree(root, own_files=True)
    assert cachectl("snapshot", "--root", root, "--json").json["entries"] == 73
    added = [data for name, data in tree(root, own_files=True).items() if name not in first]
    assert len(added) == 1 and len(added[0]) < size / 1000
    assert len({record["name"] for record in cachectl("log", "--root", root, "--json").json}) == 2


def test_a_snapshot_reads_only_files_whose_size_or_time_moved(root, monkeypatch):
    monkeypatch.setattr(snapshots, "SETTLE_NS", 0)
    Store(root).snapshot("a")
    source = Path(one(root, "triton-kernel").path, "vector_add.ptx")
    before = source.stat()
    source.write_bytes(source.read_bytes().replace(b"add.f32", b"sub.f32"))
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    read, contents = [], Folder.contents
    monkeypatch.setattr(Folder, "contents", lambda folder: read.append(folder.path) or contents(folder))
    Store(root).snapshot("b")
    assert read == [str(source.parent)]
    assert digests(root, "b") == digests(root) != digests(root, "a")


def test_restore_adds_replaces_and_removes_and_can_be_undone(seeded, corpus):
    cachectl("snapshot", "good", "-m", "before the upgrade", "--root", seeded)
    good = files_in(seeded), digests(seeded)
    cachectl(
        "import",
        corpus / "gpu-contended",
        corpus / "history/triton-3.4.0",
        "--on-conflict",
        "replace",
        "--root",
        seeded,
    )
    cachectl("prune", "vector_add", "mv_kernel", "-y", "--root", seeded)
    changed = digests(seeded)
    done = cachectl("restore", "good", "--root", seeded, "--json").json
    assert (done["added"], done["replaced"], done["removed"]) == (10, 2, 7)
    assert (files_in(seeded), digests(seeded)) == good
    cachectl("undo", "--root", seeded)
    assert digests(seeded) == changed
    assert cachectl("restore", "good", "mv_kernel", "--root", seeded, "--json").json["added"] == 4
    log = cachectl("log", "--root", seeded, "--json").json
    assert [r["operation"] for r in log] == [
        "restore",
        "undo",
        "restore",
        "prune",
        "import",
        "snapshot",
        "import",
    ]
    assert (
        log[-2]["message"] == "before the upgrade" and log[2]["undone"] and log[0]["user"] and log[0]["time"]
    )


def test_undo_goes_back_step_by_step_to_the_same_bytes(root, corpus):
    steps = [
        ["verify", "--repair"],
        ["invalidate", "vector_add", "main"],
        ["import", corpus / "history/tilelang-0.1.9"],
    ]
    states = []
    for step in [*steps, ["invalidate", "bmm_kernel"]]:
        states.append((files_in(root), digests(root)))
        cachectl(*step, "--root", root)
    for state in reversed(states):
        cachectl("undo", "--root", root)
        assert (files_in(root), digests(root)) == state
    assert "nothing to undo" in cachectl("undo", "--root", root, code=1).err


def test_undo_keeps_tables_and_the_database(seeded):
    assert cachectl("undo", "--root", seeded, "--json").json["removed"] == 73
    assert sql(database_of(seeded), "SELECT count(*) FROM sqlite_master WHERE type = 'table'") == [(8,)]


def test_undo_leaves_what_has_changed_since_and_says_so(seeded):
    tuning = one(seeded, "tilelang-autotune")
    Path(tuning.path, "latency.json").write_text('{"latency": 1}')
    outcome = cachectl("undo", "--root", seeded)
    assert tuning.id[:8] in outcome.err and "changed since" in outcome.err
    assert [entry.id for entry in Store(seeded).ls()] == [tuning.id]


def test_undo_never_acts_for_another_host_or_root(seeded, tmp_path, monkeypatch):
    copy = shutil.copytree(seeded, tmp_path / "copy")
    assert "other caches" in cachectl("undo", "--root", copy, code=1).err
    monkeypatch.setattr(locks, "whoami", lambda: {"user": "root", "host": "another-node"})
    assert "another host" in cachectl("undo", "--root", seeded, code=1).err
    assert len(digests(seeded)) == len(digests(copy)) == 73


def test_undo_says_that_a_prune_stays(seeded):
    cachectl("invalidate", "scale_rows", "--root", seeded)
    cachectl("prune", "vector_add", "-y", "--root", seeded)
    assert "prune kept no copy" in cachectl("undo", "--root", seeded).err


def test_names_are_not_reused_and_deleting_frees_the_contents(root):
    cachectl("snapshot", "a", "--root", root)
    assert "exists" in cachectl("snapshot", "a", "--root", root, code=1).err
    cachectl("snapshot", "a", "--delete", "--root", root)
    assert not list(root.glob(".cachectl/*/*"))


def test_a_damaged_pack_restores_nothing(seeded):
    cachectl("snapshot", "a", "--root", seeded)
    cachectl("prune", "main", "-y", "--root", seeded)
    (pack,) = seeded.glob(".cachectl/packs/*")
    pack.write_bytes(pack.read_bytes()[:1000])
    before = tree(seeded)
    assert "history lacks" in cachectl("restore", "a", "--root", seeded, code=1).err
    assert tree(seeded) == before
    cachectl("verify", "--in", "a", "--root", seeded, code=3)
    cachectl("snapshot", "b", "--root", seeded)  # stores again what that pack held
    assert digests(seeded, "b") == digests(seeded)


def test_a_newer_store_is_refused(seeded):
    (seeded / ".cachectl/version").write_text("2\n")
    for arguments in (["invalidate", "main"], ["snapshot"], ["log"], ["prune", "--history", "0s", "-y"]):
        assert "upgrade cachectl" in cachectl(*arguments, "--root", seeded, code=1).err
    assert len(Store(seeded).ls()) == 73


def test_the_released_store_format_opens_whole(tmp_path):
    subprocess.run(["tar", "-xf", FIXTURES / "formats/store-v1.tar.xz", "-C", tmp_path], check=True)
    store = Store(tmp_path)
    assert [record.operation for record in store.log()] == ["invalidate", "snapshot", "import"]
    assert one(tmp_path, "tilelang-autotune").label == "gemm(2048, 2048, 2048)"
    record = store.log()[0]
    here = record._replace(
        **locks.whoami(), caches={family: store.history.places()[family] for family in record.caches}
    )
    store.history.write(here, store.history.steps(record))  # as if it had been made on this machine
    assert len(store.undo().add) == record.removed > 0
    assert digests(tmp_path) == digests(tmp_path, "sample")
    assert {entry.kind for entry in store.ls(state="sample")} == set(KINDS)


def tuning_bundle(directory, number, version):
    """A bundle of one made-up kernel in two caches, in one of several versions."""
    root, config = directory / f"{number}-{version}", {"kwargs": {"BLOCK": version}}
    documents = {
        f"triton/{'ABCDEF'[number] * 52}/k{number}.autotune.json": {
            "key": [1],
            "configs_timings": [[config, [1.0]]],
        },
        "recorded/op.json": {f"m::k{number}": {"[]": config}},
    }
    for name, document in documents.items():
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text(json.dumps(document))
    return root


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_random_histories_agree_with_a_dictionary(corpus, tmp_path, seed):
    sources = [tuning_bundle(tmp_path, number, version) for number in range(3) for version in (1, 2)]
    sources += [corpus / "history/triton-3.4.0", corpus / "history/flaggems-5.0.2"]

    def contents(root):
        with Store(root).open() as state:
            return {
                e.id: (e.name, {n: f.data for n, f in files.items()})
                for e, files in state.read(state.entries())
            }

    offered = {source: contents(source) for source in sources}
    chance, root = random.Random(seed), tmp_path / "root"
    store, model, undo_stack, saved = Store(root), {}, [], {}
    for step in range(40):
        before = model
        action = chance.choice(
            ["import"] * 4 + ["invalidate", "snapshot", "restore", "undo"] * 2 + ["prune", "delete"]
        )
        if action == "import":
            source, rule = chance.choice(sources), chance.choice(["keep", "replace"])
            store.import_(source, on_conflict=rule)
            model = model | offered[source] if rule == "replace" else offered[source] | model
        elif action == "invalidate" and model:
            name = chance.choice(sorted({name for name, _ in model.values()}))
            store.invalidate(Selector(name, kind="*"))
            model = {id: value for id, value in model.items() if value[0] != name}
        elif action == "snapshot":
            record = store.snapshot(f"named-{step}" if chance.random() < 0.7 else None)
            saved[record.name] = model
        elif action == "restore" and saved:
            name = chance.choice(list(saved))
            store.restore(name)
            model = saved[name]
        elif action == "undo" and undo_stack:
            store.undo()
            before = model = undo_stack.pop()
        elif action == "undo":
            with pytest.raises(NoMatch):
                store.undo()
        elif action == "prune":
            store.prune(history=0)
            undo_stack, saved = [], {name: state for name, state in saved.items() if name.startswith("named")}
        elif action == "delete" and saved:
            name = chance.choice(list(saved))
            store.delete_snapshot(name)
            del saved[name]
        undo_stack += [before] if model != before else []
        assert contents(root) == model, (step, action)
    saved[store.snapshot().name] = model
    for name, state in saved.items():
        store.restore(name)
        assert contents(root) == state

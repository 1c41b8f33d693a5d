"""Random histories, compared with dictionaries. The store's files are harmed, and the root moves among hosts."""

import json
import os
import random
import shutil

import pytest

from cachectl import CachectlError, NoMatch, Selector, Store
from cachectl.store import locks

pytestmark = pytest.mark.slow
HARMFUL_SEEDS = int(os.environ.get("HISTORY_SEEDS", 2))
ORDINARY = ["import_"] * 4 + ["invalidate", "snapshot", "restore", "undo"] * 2 + ["prune", "delete", "move"]


def made_up_root(directory, number, version):
    """One made-up kernel in two caches, in one of several versions."""
    root, config = directory / f"{number}-{version}", {"kwargs": {"BLOCK": version}}
    tuning = {"key": [number], "configs_timings": [[config, [1.0]]]}
    documents = {
        f"triton/{'ABCDEF'[number] * 52}/k{number}.autotune.json": tuning,
        "recorded/op.json": {f"m::k{number}": {"[]": config}},
    }
    for name, document in documents.items():
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text(json.dumps(document))
    return root


def contents(state):
    return {e.id: (e.name, e.digest) for e, _ in state.read(state.entries())}


@pytest.fixture(scope="module")
def offered(corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("offered")
    sources = [made_up_root(directory, number, version) for number in range(3) for version in (1, 2)]
    sources.append(corpus / "history/flaggems-5.0.2")
    return {source: contents(Store(source).live()) for source in sources}


class World:
    """`live`, `undo_stack` and `saved` say what the caches and their history should hold."""

    def __init__(self, directory, offered, seed, monkeypatch):
        self.directory, self.offered, self.chance = directory, offered, random.Random(seed)
        self.monkeypatch, self.moves = monkeypatch, 0
        self.live, self.undo_stack, self.saved = {}, [], {}
        self.is_harmed = False
        (directory / "0").mkdir()

    @property
    def store(self):
        return Store(self.directory / str(self.moves), notify=lambda note: None)

    def changed_to(self, live):
        if live != self.live:
            self.undo_stack.append((self.store.log()[0].id, self.live))
        self.live = live

    def import_(self):
        source, rule = self.chance.choice(list(self.offered)), self.chance.choice(["keep", "replace"])
        self.store.import_(source, on_conflict=rule)
        self.changed_to(
            self.live | self.offered[source] if rule == "replace" else self.offered[source] | self.live
        )

    def invalidate(self):
        if self.live:
            name = self.chance.choice(sorted({name for name, _ in self.live.values()}))
            self.store.invalidate(Selector(name, kind="*"))
            self.changed_to({id: value for id, value in self.live.items() if value[0] != name})

    def snapshot(self):
        name = f"named-{self.chance.getrandbits(32)}" if self.chance.random() < 0.7 else None
        name = self.store.snapshot(name).name
        self.saved[name] = self.live
        with self.store.open(name) as state:
            assert contents(state) == self.live

    def restore(self):
        if self.saved:
            name = self.chance.choice(list(self.saved))
            self.store.restore(name)
            self.changed_to(self.saved[name])

    def undo(self):
        if not (self.undo_stack or self.is_harmed):
            with pytest.raises(NoMatch):
                self.store.undo()
            return
        plan = self.store.undo()
        if self.undo_stack and plan.undoes == [self.undo_stack[-1][0]] and not self.is_harmed:
            self.live = self.undo_stack.pop()[1]
            return
        # After harm, an operation may be given up, and the entries of those before it have then changed since.
        assert self.is_harmed
        ids = [id for id, _ in self.undo_stack]
        before = dict(self.undo_stack).get(plan.undoes[0])
        later = [id for id in ids if id > plan.undoes[0]]
        assert plan.notes or not later, "passed over an operation without a word"
        live = contents(self.store.live())
        assert before is None or all(
            live.get(id) in (self.live.get(id), before.get(id)) for id in live | self.live
        )
        self.undo_stack, self.live = [pair for pair in self.undo_stack if pair[0] < plan.undoes[0]], live

    def prune(self):
        self.store.prune(history=0)
        self.undo_stack = []
        self.saved = {name: state for name, state in self.saved.items() if name.startswith("named")}

    def delete(self):
        if self.saved:
            name = self.chance.choice(list(self.saved))
            self.store.delete_snapshot(name)
            del self.saved[name]

    def move(self):
        shutil.move(self.store.locations.root, self.directory / str(self.moves + 1))
        self.moves += 1
        self.monkeypatch.setattr(locks, "whoami", lambda: {"user": "root", "host": f"host-{self.moves}"})

    def harm(self):
        files = [path for folder in ("log", "manifests", "packs") for path in self.files_in(folder)]
        if not files:
            return
        self.is_harmed, path = True, self.chance.choice(files)
        data, how = bytearray(path.read_bytes()), self.chance.choice(["flip", "empty", "delete"])
        if how == "delete" or not data:
            path.unlink()
            return
        data[self.chance.randrange(len(data))] ^= 1 << self.chance.randrange(8)
        path.write_bytes(data if how == "flip" else b"")

    def files_in(self, folder):
        return sorted(
            (self.directory / str(self.moves) / ".cachectl" / folder).glob("*"),
            key=lambda p: p.stat().st_mtime_ns,
        )

    def repair(self):
        result = self.store.verify(history=True, repair=True)
        assert all("--partial" in problem.problem for problem in result.remaining)

    def recoverable(self):
        """The entries that are live, or that a repair and an import would bring back."""
        copy = shutil.copytree(self.store.locations.root, self.directory / "trial")
        store = Store(copy, notify=lambda note: None)
        store.verify(history=True, repair=True)
        found = set(contents(store.live()).items())
        for record in store.log():
            entries = store.history.state(record).entries()
            lacking = store.history.packs.lacking(entries)
            found |= {(e.id, (e.name, e.digest)) for e in entries if e not in lacking}
        shutil.rmtree(copy)
        return found


@pytest.mark.parametrize("seed", range(2))
def test_random_histories_agree_with_a_dictionary(offered, tmp_path, monkeypatch, seed):
    world = World(tmp_path, offered, seed, monkeypatch)
    for step in range(40):
        action = world.chance.choice(ORDINARY)
        getattr(world, action)()
        assert contents(world.store.live()) == world.live, (step, action)
    world.snapshot()
    assert not world.store.verify(history=True).problems
    for name, state in world.saved.items():
        world.store.restore(name)
        assert contents(world.store.live()) == state


@pytest.mark.parametrize("seed", range(HARMFUL_SEEDS))
def test_whatever_harm_the_store_takes_only_deleting_loses_an_entry(offered, tmp_path, monkeypatch, seed):
    world = World(tmp_path, offered, seed, monkeypatch)
    recoverable = set()
    for step in range(35):
        action = world.chance.choice([*ORDINARY, *["harm"] * 4, "repair"])
        try:
            getattr(world, action)()
        except CachectlError as error:
            assert action in ("undo", "restore", "delete") and world.is_harmed, (step, action)
            assert "`cachectl " in str(error) or "the latest are" in str(error), "the refusal names no way on"
        assert contents(world.store.live()) == world.live, (step, action)
        before, recoverable = recoverable, world.recoverable()
        assert before <= recoverable or action in ("harm", "prune", "delete"), (step, action)
        if action in ("prune", "delete"):
            for name in (name for name, state in world.saved.items() if not world.is_harmed):
                assert world.saved[name].items() <= recoverable

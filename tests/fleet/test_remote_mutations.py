"""A remote's marker, directories and file names, as copying and tidying tools leave them."""

import random
import shutil

import pytest

from cachectl import Store
from tests.fleet.roots import H100, H200, tuned
from tests.support import cachectl


def mutate(remote, chance):
    path = chance.choice(sorted(remote.rglob("*")))
    action = chance.choice(["delete", "file", "directory", "dangling", "rename", "copy", "litter"])
    suffix = chance.choice([".bak", " (1)", "~", "x", "\n", "\udcff"])
    if action == "rename":
        path.rename(f"{path}{suffix}")
    elif action == "copy" and path.is_file():
        shutil.copy(path, f"{path}{suffix}")
    elif action in ("copy", "litter"):
        path.with_name(f"._{path.name}").write_bytes(chance.randbytes(40))
    else:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        if action == "file":
            path.write_bytes(chance.randbytes(chance.choice([0, 40])))
        elif action == "directory":
            path.mkdir()
        elif action == "dangling":
            path.symlink_to("nowhere")
    return action in ("copy", "litter")


@pytest.mark.slow
def test_a_mutated_remote_is_read_or_refused_with_advice(tmp_path):
    for gpu in (H100, H200):
        Store(tuned(tmp_path / gpu, 64, gpu=gpu)).push(tmp_path / "sound")
    codes = set()
    for seed in range(60):
        remote = shutil.copytree(tmp_path / "sound", tmp_path / str(seed))
        only_added = mutate(remote, random.Random(seed))
        pulled = cachectl("pull", remote, "--root", tmp_path / "here", "--dry-run", "--json", code=None)
        listed = cachectl("ls", "--in", remote, "--json", code=None)
        codes.add(pulled.code)
        if only_added:
            assert (pulled.code, len(listed.json), listed.err) == (0, 2, ""), seed
        assert pulled.code == 1 or pulled.json["added"] == 1, seed
        for outcome in (pulled, listed):
            assert outcome.code == 0 or "; " in outcome.err.splitlines()[-1], (seed, outcome)
    assert codes == {0, 1}

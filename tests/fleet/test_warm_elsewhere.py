"""From one cold run of all three frameworks to a warm start elsewhere: by remote, by bundle, and in an image."""

import os
import shutil
import stat
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from cachectl import Selector, Store
from tests import workloads
from tests.hooks.support import said
from tests.support import COMMAND, cachectl, digests, tree

pytestmark = pytest.mark.frameworks

STUB_GPU = ("--arch", "sm_90", "--gpu", "Stub GPU")
STRICT = (*COMMAND, "run", "--strict", "--")
# A uid with no passwd entry. It may read everything, as Python itself can lie in root's home, but not write.
AS_A_STRANGER = (
    "setpriv --reuid=54321 --regid=54321 --clear-groups "
    "--inh-caps=+dac_read_search --ambient-caps=+dac_read_search"
)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A root after the run `cold`, which pushed to `remote` beside it, and with other work in it as well."""
    root = tmp_path_factory.mktemp("used") / "root"
    env = {"CACHECTL_RUN": "cold", "CACHECTL_REMOTE": root.parent / "remote", "CACHECTL_PUSH": "1"}
    cold = workloads.run(root, mode="track", env=env)
    assert sum(cold.compiled.values()) == 14
    workloads.run(root, "single", mode="track")
    Store(root).export(root.parent / "used.parquet", Selector(used_by="cold"))
    return root, cold


@pytest.fixture
def image():
    """Outside pytest's own directory, which only its owner can enter."""
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        yield Path(directory)


def test_an_empty_machine_passes_strict_from_the_remote_and_holds_no_loser(source, remote, tmp_path):
    (root, cold), here = source, tmp_path / "here"
    if remote.startswith("s3://"):  # one framework is pushed by a job, and the slower ones are copied
        workloads.run(
            tmp_path / "a", "triton", mode="track", env={"CACHECTL_REMOTE": remote, "CACHECTL_PUSH": "1"}
        )
        assert len(Store().push(remote, state=root.parent / "remote").add) == 16
    else:
        shutil.copytree(root.parent / "remote", remote)
    (workloads.scratch(here) / "pyproject.toml").write_text(f'[tool.cachectl]\nremote = "{remote}"')

    warm = workloads.run(here, prefix=STRICT)

    assert warm.idle and warm.winners == cold.winners and said(warm) == []
    assert digests(here).keys() == digests(here, root.parent / "used.parquet").keys()
    report, first = Store(here).report(), Store().stats(remote=root.parent / "remote")
    assert (report["hits"], report["fetched"], report["hits_without_figure"]) == (10, 10, 0)
    if not remote.startswith("s3://"):
        assert report["seconds_saved"] == pytest.approx(first["seconds_spent"]) and first["seconds_spent"] > 0
    cachectl("verify", "--root", here)


def test_a_used_only_bundle_holds_no_losing_candidate(source):
    root, _ = source
    used = Store().ls(state=root.parent / "used.parquet")
    kernels = Counter(entry.function for entry in used if entry.kind.endswith("-kernel"))
    # A tilelang tuning holds its winner's binary itself.
    assert kernels == {"increment": 1, "scale": 1, "fill": 1, "gems_copy": 1, "gems_square": 1}
    assert len(Store(root).ls(Selector(kind=["tilelang-kernel", "triton-kernel"]))) == 15


def test_it_seeds_a_root_that_passes_strict_and_a_warm_run_needs_the_same(source, tmp_path):
    (root, cold), here = source, tmp_path / "here"
    bundle = root.parent / "used.parquet"
    assert cachectl("seed", bundle, *STUB_GPU, "--root", here, "--json").json["skipped"] == 0

    warm = workloads.run(here, prefix=STRICT)

    assert warm.idle and warm.winners == cold.winners
    cachectl("export", "--used-by", "last", "--root", here, "-o", tmp_path / "again.parquet")
    assert digests(here, tmp_path / "again.parquet") == digests(here, bundle)


def test_a_warm_run_on_a_full_cache_names_no_loser_either(source, tmp_path):
    root, _ = source
    assert workloads.run(root, "triton", mode="track", env={"CACHECTL_RUN": "warm"}).idle
    used = Counter(entry.kind for entry in Store(root).ls(Selector(used_by="warm")))
    assert used == {"triton-kernel": 2, "triton-autotune": 1, "triton-module": 1}


def bake(bundle, root):
    cachectl("seed", bundle, *STUB_GPU, "--root", root)
    for path in [root, *root.rglob("*")]:
        needed = stat.S_IROTH | (stat.S_IXOTH if path.is_dir() else 0)
        assert path.stat().st_mode & needed == needed, f"{path} is not for everyone to read"
        path.chmod(path.stat().st_mode & ~0o222)


def run_in_pod(image, *steps, **options):
    scratch = workloads.scratch(image / "root")
    scratch.chmod(0o1777)
    user = AS_A_STRANGER.split() if os.geteuid() == 0 else []
    env = {"HOME": "/nonexistent", "XDG_CACHE_HOME": None}
    return workloads.run(image / "root", *steps, prefix=(*user, *STRICT), env=env, **options)


def test_a_baked_root_passes_strict_read_only_under_another_uid(source, image):
    root, cold = source
    bake(root.parent / "used.parquet", image / "root")
    before = tree(image / "root", own_files=True)

    pod = run_in_pod(image)

    assert pod.idle and pod.winners == cold.winners
    assert tree(image / "root", own_files=True) == before


def test_strict_names_what_a_baked_root_lacks(source, image):
    root, _ = source
    bake(root.parent / "used.parquet", image / "root")
    pod = run_in_pod(image, "scale", "scale:8192", swallow=True, check=False)
    assert pod.returncode == 3
    assert list(pod.errors) == ["scale:8192"] and "scale" in pod.stderr

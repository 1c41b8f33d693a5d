"""A compiler's version is what it calls itself, whatever pip recorded."""

import shutil
import sys

import pytest

from cachectl import Store
from cachectl.formats.installed import installed_versions


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Writes files into a directory that comes first on Python's path."""

    def write(files):
        for name, text in files.items():
            (tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "site" / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path / "site")

    for compiler in ("tilelang", "triton"):
        monkeypatch.delitem(sys.modules, compiler, raising=False)
    return write


@pytest.mark.parametrize(
    ("checkout", "stale"),
    [
        ({}, {"0.1.12_cuda_gitbbbbbbbb", "0.1.13_cuda_gitbbbbbbbb"}),
        ({"VERSION": "0.1.13\n"}, {"0.1.12_cuda_gitbbbbbbbb"}),
    ],
    ids=["wheel", "checkout"],
)
def test_another_commit_of_a_tilelang_checkout_is_not_stale(site, corpus, tmp_path, checkout, stale):
    recorded = {"tilelang-0.1.13.dist-info/METADATA": "Name: tilelang\nVersion: 0.1.13+cuda.gitaaaaaaaa\n"}
    site({"tilelang/__init__.py": "raise SystemExit('must not be imported')"} | recorded | checkout)
    versions = {"0.1.12_cuda_gitbbbbbbbb", "0.1.13_cuda_gitaaaaaaaa", "0.1.13_cuda_gitbbbbbbbb"}
    for version in versions:
        binaries = corpus / "history/tilelang-0.1.13/tilelang/0.1.13/cuda-binaries"
        shutil.copytree(binaries, tmp_path / "root/tilelang" / version / binaries.name)
    pruned = Store(tmp_path / "root").prune(stale=True, dry_run=True).remove
    assert {entry.key.partition("/")[0] for entry in pruned} == stale
    seeded = Store(tmp_path / "new").seed(tmp_path / "root", arch="sm_90", dry_run=True).add
    assert {entry.key.partition("/")[0] for entry in seeded} == versions - stale


def test_a_vendors_triton_that_overwrote_the_original_has_its_own_version(site):
    site(
        {
            "triton/__init__.py": "__version__ = '3.2.0'\nraise SystemExit('must not be imported')",
            "triton-3.5.0.dist-info/METADATA": "Name: triton\nVersion: 3.5.0\n",
        }
    )
    assert installed_versions()["triton"] == "3.2.0"

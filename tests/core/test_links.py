"""Entries that are symbolic links, hold links, or hold what other tools leave there."""

import os
import shutil
from pathlib import Path

import pytest

from cachectl import Selector, Store
from tests.support import cachectl, database_of, digests, one, tree

SECRET = b'{"password": "not for a bundle"}'


@pytest.fixture(autouse=True)
def private_umask():
    """Links out of a cache are followed only where no other user can have put them."""
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture(scope="module")
def small_bundle(corpus, tmp_path_factory):
    path, source = tmp_path_factory.mktemp("small") / "b.parquet", Store(corpus / "gpu")
    kernels = source.ls(Selector(kind="triton-kernel"))[:2]
    others = [one(corpus / "gpu", kind, "scale_rows") for kind in ("tilelang-kernel", "tilelang-binary")]
    source.export(path, Selector([entry.id for entry in kernels + others]))
    return path


@pytest.fixture
def own(private_umask, small_bundle, tmp_path):
    Store(tmp_path / "own").import_(small_bundle)
    return tmp_path / "own"


def move_behind_a_link(path, target):
    target.parent.mkdir(exist_ok=True)
    path.rename(target)
    path.symlink_to(target)


def exported(root, tmp_path):
    Store(root).export(tmp_path / "b.parquet")
    return digests(root, tmp_path / "b.parquet")


@pytest.mark.parametrize(
    ("kind", "file"),
    [
        ("triton-kernel", "vector_add.cubin"),
        ("triton-kernel", ""),
        ("tilelang-binary", "kernel.cubin"),
        ("tilelang-kernel", ""),
    ],
)
@pytest.mark.slow
def test_what_lies_behind_a_link_is_exported_and_comes_back_after_undo(own, tmp_path, kind, file):
    before, entry = digests(own), one(own, kind)
    path = Path(entry.path, file)
    move_behind_a_link(path, tmp_path / "elsewhere" / path.name)
    behind = tree(tmp_path / "elsewhere")
    assert exported(own, tmp_path) == before and Store(own).verify().problems == []

    Store(own).invalidate(entry.id)
    assert not os.path.lexists(entry.path) and tree(tmp_path / "elsewhere") == behind
    shutil.rmtree(tmp_path / "elsewhere")
    Store(own).undo()
    assert digests(own) == before and Store(own).verify().problems == []


@pytest.mark.parametrize("remove", [Store.invalidate, Store.prune])
def test_a_file_that_another_entry_links_to_outlives_its_own_entry(own, remove):
    first, second = Store(own).ls("vector_add")
    link = Path(second.path, "vector_add.cubin")
    link.unlink()
    link.symlink_to(Path("..", first.key, link.name))
    data = link.read_bytes()
    remove(Store(own), first.id)
    assert not os.path.exists(first.path) and link.read_bytes() == data


@pytest.mark.parametrize("kind", ["triton-kernel", "tilelang-kernel"])
def test_a_notebooks_checkpoints_neither_hide_an_entry_nor_get_lost(own, tmp_path, kind):
    before, entry = digests(own), one(own, kind)
    Path(entry.path, ".ipynb_checkpoints").mkdir()
    Path(entry.path, ".ipynb_checkpoints/edited.cu").write_text("mine")
    files = tree(own)
    assert exported(own, tmp_path) == before
    assert ".ipynb_checkpoints" in cachectl("invalidate", entry.id, "--root", own).err
    assert not os.path.exists(entry.path)
    Store(own).undo()
    assert tree(own) == files


def test_a_linked_database_is_named(own, corpus):
    database = database_of(corpus / "gpu")
    link = own / database.relative_to(corpus / "gpu")
    link.parent.mkdir(parents=True)
    link.symlink_to(database)
    assert [each.path for each in Store(own).verify().unknown] == [str(link)]
    for command in (["export", "-o", own.with_name("b.parquet")], ["invalidate", "vector_add"]):
        assert cachectl(*command, "--root", own).err.count(f"{link} is a symbolic link") == 1


def secret_as_a_binary(entry, private):
    Path(entry, "vector_add.cubin").unlink()
    Path(entry, "vector_add.cubin").symlink_to(private / "metadata.json")


def secret_as_another_file(entry, private):
    Path(entry, "metadata.json").symlink_to(private / "metadata.json")


def secret_as_an_entry(entry, private):
    Path(entry).parents[1].joinpath("tilelang", "c" * 64).symlink_to(private)


@pytest.mark.parametrize("plant", [secret_as_a_binary, secret_as_another_file, secret_as_an_entry])
@pytest.mark.parametrize("option", ["--root", "--in"])
@pytest.mark.slow
def test_a_link_to_a_private_file_is_named_and_leaks_nothing(own, tmp_path, plant, option):
    private = tmp_path / "private"
    private.mkdir()
    (private / "metadata.json").write_bytes(SECRET)
    (private / "manifest.json").write_bytes(SECRET)
    plant(one(own, "triton-kernel").path, private)
    before = tree(own)
    outcome = cachectl("export", option, own, "-o", tmp_path / "b.parquet")
    assert any(words in outcome.err + outcome.out for words in ("symbolic link", "damaged", "passed over"))
    with Store(own).open(tmp_path / "b.parquet") as bundle:
        assert not any(
            SECRET in file.data for _, files in bundle.read(bundle.entries()) for file in files.values()
        )
    Store(own).verify(repair=True)
    assert tree(own) == before


@pytest.mark.parametrize("file", ["vector_add.cubin", ""])
@pytest.mark.slow
def test_no_link_leads_out_of_a_foreign_or_shared_cache(own, tmp_path, file):
    entry = one(own, "triton-kernel")
    path = Path(entry.path, file)
    move_behind_a_link(path, tmp_path / "elsewhere" / path.name)
    Store(tmp_path / "other").export(tmp_path / "b.parquet", state=own)
    assert entry.id not in digests(own, tmp_path / "b.parquet")

    (own / "triton").chmod(0o775)
    assert entry.id not in exported(own, tmp_path)
    assert entry.path in cachectl("invalidate", "vector_add", "--root", own).err
    assert path.is_symlink()

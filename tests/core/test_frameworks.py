"""The main job, judged by the real libraries."""

import shutil
from pathlib import Path

import pytest

from tests import workloads
from tests.support import cachectl, one

pytestmark = pytest.mark.frameworks


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """What a cold run of all three frameworks did, and its bundle. The caches themselves are gone."""
    directory = tmp_path_factory.mktemp("shipped")
    cold = workloads.run(directory / "source", *workloads.FRAMEWORKS)
    cachectl("export", "--to", "parquet", "--root", directory / "source", "-o", directory / "b.parquet")
    shutil.rmtree(directory / "source")
    return cold, directory / "b.parquet"


def test_a_seeded_root_is_warm_and_invalidate_brings_back_exactly_that_work(shipped, tmp_path):
    cold, bundle = shipped
    assert set(cold.timed) == {"double", "scale", "gems_copy", "gems_square"}
    cachectl("seed", bundle, "--root", tmp_path)
    warm = workloads.run(tmp_path, *workloads.FRAMEWORKS)
    assert warm.idle and warm.winners == cold.winners

    cachectl("invalidate", "main", "scale", "gems_copy", "--root", tmp_path)
    again, dropped = workloads.run(tmp_path, *workloads.FRAMEWORKS), ("double", "scale", "gems_copy")
    assert again.compiled == {name: cold.compiled[name] for name in dropped}
    assert again.timed == {name: cold.timed[name] for name in dropped}


def test_after_repair_tilelang_runs_again(shipped, tmp_path):
    cachectl("seed", shipped[1], "--root", tmp_path)
    Path(one(tmp_path, "tilelang-autotune").path, "best_config.json").write_text("")
    assert "double" in workloads.run(tmp_path, "double", swallow=True).errors
    cachectl("verify", "--repair", "--root", tmp_path)
    mended = workloads.run(tmp_path, "double")
    assert (mended.compiled, mended.timed) == ({}, {"double": 3})
    cachectl("verify", "--root", tmp_path)


def test_after_repair_a_moved_triton_cache_hits(shipped, tmp_path):
    cachectl("seed", shipped[1], "--root", tmp_path / "old")
    (tmp_path / "old").rename(tmp_path / "new")
    cachectl("verify", "--repair", "--root", tmp_path / "new")
    assert workloads.run(tmp_path / "new", "triton").idle

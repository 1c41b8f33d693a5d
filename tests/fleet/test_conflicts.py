"""One rule settles conflicts, so the outcome depends on neither the order nor the batches of the inputs."""

import shutil
import tempfile
from itertools import pairwise, permutations
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cachectl import Store
from tests.fleet.roots import H100, H200, tuned, winner
from tests.support import database_of, digests, one, sql

A100 = "NVIDIA A100-SXM4-80GB"
# The block that won, its latency, the GPU, and how it was timed.
VERSION = st.tuples(
    st.sampled_from([32, 64, 128]),
    st.sampled_from([1.0, 1.01, 2.0]),
    st.sampled_from([H200, H100, A100]),
    st.sampled_from(["contended", "unchecked", "validated"]),
)


def root_with(directory, version):
    block, latency, gpu, timing = version
    return tuned(directory, block, latency, gpu=gpu, **({} if timing == "unchecked" else {timing: True}))


def version_in(root):
    entry = one(root, "triton-autotune")
    timing = next((name for name in ("contended", "validated") if entry.fact(name)), "unchecked")
    return entry.config["BLOCK"], entry.latency_ms, entry.gpu, timing


@st.composite
def arrivals(draw):
    """Some versions, one of them from an H200, and two ways for them to arrive: lists of batches of indexes."""
    block, latency, _, timing = draw(VERSION)
    versions = [(block, latency, H200, timing), *draw(st.lists(VERSION, min_size=1, max_size=4))]

    def batches():
        order = draw(st.permutations(range(len(versions))))
        cuts = [0, *sorted(draw(st.sets(st.integers(1, len(order) - 1)))), len(order)]
        return [order[start:end] for start, end in pairwise(cuts)]

    return versions, batches(), batches()


@pytest.mark.slow
@settings(max_examples=30, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(arrivals())
def test_order_and_batches_do_not_matter(machine, tmp_path, arrival):
    machine.plug_in((H200, "9.0"))
    versions, first_way, second_way = arrival
    directory = Path(tempfile.mkdtemp(dir=tmp_path))
    roots = [root_with(directory / str(number), version) for number, version in enumerate(versions)]
    outcomes = {}
    for number, batches in enumerate((first_way, second_way)):
        imported, seeded, pulled, remote = (
            directory / f"{name}-{number}" for name in ("i", "s", "p", "remote")
        )
        for batch in batches:
            Store(imported).import_([roots[at] for at in batch], on_conflict="faster")
            Store(seeded).seed([roots[at] for at in batch], on_conflict="faster", take_all=True)
            for at in batch:
                Store(roots[at]).push(remote)
            Store(pulled).pull(remote, on_conflict="faster")
        outcomes |= {root.name: version_in(root) for root in (imported, seeded, pulled)}
    (outcome,) = set(outcomes.values())

    def worse(version):
        return ["validated", "unchecked", "contended"].index(version[3]), version[1]

    own = [version for version in versions if version[2] == H200]
    assert outcome in own and worse(outcome) == min(map(worse, own))


@pytest.mark.slow
@settings(max_examples=20, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(arrivals())
def test_readers_of_a_remote_agree_with_pushes_that_saw_each_other(tmp_path, arrival):
    """Pushes that race send everything, since none sees the others' files."""
    versions, first_way, _ = arrival
    directory = Path(tempfile.mkdtemp(dir=tmp_path))
    for at in (at for batch in first_way for at in batch):
        store = Store(root_with(directory / str(at), versions[at]))
        store.push(directory / "in-turn")
        store.push(directory / f"alone-{at}")
        shutil.copytree(directory / f"alone-{at}", directory / "raced", dirs_exist_ok=True)

    def held(remote):
        entries = Store().ls(state=directory / remote)
        return {e.gpu: (e.config, e.latency_ms, e.flag("contended"), e.flag("validated")) for e in entries}

    assert held("raced") == held("in-turn") and held("raced").keys() == {version[2] for version in versions}


def retuned(corpus, root, block, latency, losers):
    """A FlagGems root in which `block` won `scale_kernel`, and every other candidate took `losers` ms."""
    database = database_of(shutil.copytree(corpus / "history/flaggems-5.0.2", root))
    for (table,) in sql(database, "SELECT name FROM sqlite_master WHERE name LIKE 'scale_kernel%'"):
        if "benchmark" in table:
            sql(database, f'UPDATE "{table}" SET p50 = iif(BLOCK = ?, ?, ?)', block, latency, losers)
        else:
            sql(database, f'UPDATE "{table}" SET BLOCK = ?, num_warps = ?', block, block // 64)
    return root


@pytest.mark.slow
@pytest.mark.parametrize(
    "versions",
    [
        [(128, 1.0, 9.0), (256, 2.0, 3.0), (128, 1.5, 2.0)],
        [(128, 1.0, 9.0), (256, 1.0, 3.0), (256, 2.0, 4.0)],
        [(128, 1.0, 9.0), (128, 1.0, 3.0), (256, 1.0, 4.0)],
    ],
    ids=["one is fastest", "two winners tie", "one winner with two sets of timings"],
)
def test_a_winner_and_its_timings_end_alike_in_any_order(machine, corpus, tmp_path, versions):
    roots = [retuned(corpus, tmp_path / f"root-{n}", *version) for n, version in enumerate(versions)]
    for root in roots:
        Store(root).push(tmp_path / f"alone-{root.name}")
        shutil.copytree(tmp_path / f"alone-{root.name}", tmp_path / "raced", dirs_exist_ok=True)
    outcomes = [digests(None, tmp_path / "raced")]
    for number, order in enumerate(permutations(roots)):
        at_once, in_turn, remote = (tmp_path / f"{name}-{number}" for name in ("once", "turn", "remote"))
        Store(at_once).import_(order, on_conflict="faster")
        for root in order:
            Store(in_turn).import_(root, on_conflict="faster")
            Store(root).push(remote)
        outcomes += [digests(at_once), digests(in_turn), digests(None, remote)]
    assert all(outcome == outcomes[0] for outcome in outcomes)
    assert outcomes[0] in map(digests, roots)
    assert all(Store(root).push(remote).is_empty for root in roots)


@pytest.fixture
def two_models(tmp_path):
    """A bundle in which the model that comes first in the alphabet is also the faster one."""
    for root in (tuned(tmp_path / "a", 64, 1.0, gpu=H100), tuned(tmp_path / "b", 128, 2.0, gpu=H200)):
        Store(root).push(tmp_path / "remote")
    assert Store().export(tmp_path / "both.parquet", state=tmp_path / "remote").entries == 2
    return tmp_path / "both.parquet"


@pytest.mark.parametrize(("gpu", "block"), [(H100, 64), (H200, 128)])
def test_an_import_prefers_this_machines_gpu(machine, two_models, tmp_path, gpu, block):
    machine.plug_in((gpu, "9.0"))
    assert not [note for note in Store(tmp_path / "here").import_(two_models).notes if "GPU" in note]
    assert winner(tmp_path / "here") == block


def test_without_a_gpu_a_cache_stays_with_its_model_and_a_guess_is_pointed_out(machine, two_models, tmp_path):
    here = tuned(tmp_path / "here", 32, 3.0, gpu=H200)
    Store(here).import_(two_models, on_conflict="faster")
    assert winner(here) == 128
    assert f"those of {H100} were preferred" in Store(tmp_path / "empty").import_(two_models).notes[0]

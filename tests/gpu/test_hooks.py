"""The hooks on a real GPU, for all three frameworks. Every launch's output is checked.

At this size 256 is much faster than 64. Contention alone picks a wrong winner only now and then, so the
warm-up also makes the other candidates look slow; the validation's timings are untouched.
"""

import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from cachectl import Selector, Store
from tests import workloads
from tests.hooks.support import block, clone, printed, reasons, report, said, script, tunings
from tests.support import COMMAND, database_of

pytestmark = [pytest.mark.gpu, pytest.mark.frameworks, pytest.mark.usefixtures("real_gpu")]

SIZE = 1 << 24
TUNED = ("double", "scale", "gems_copy", "gems_square")
WITH_CALLBACKS = ("offset", "clear")
STRICT = [*COMMAND, "run", "--strict", "--"]
HOG = """
import torch
a = torch.rand(8192, 8192, device="cuda", dtype=torch.bfloat16)
print("busy", flush=True)
while True:
    (a @ a).sum().item()
"""


def steps(*names):
    return [f"{name}:{SIZE}" for name in names]


def run(root, *names, **options):
    return workloads.run(root, *steps(*names or (*TUNED, "increment", "fill")), gpu=True, **options)


@contextmanager
def busy_gpu():
    with subprocess.Popen([sys.executable, "-c", HOG], stdout=subprocess.PIPE, text=True) as hog:
        try:
            assert hog.stdout.readline() == "busy\n"
            yield
        finally:
            hog.kill()


@pytest.fixture(scope="module")
def contended(real_gpu, tmp_path_factory):
    root = tmp_path_factory.mktemp("contended") / "root"
    with busy_gpu():
        names = (*TUNED, *WITH_CALLBACKS, "increment", "fill")
        result = run(root, *names, mode="warmup,record", fastest=64, env={"CACHECTL_RUN": "cold"})
    assert set(result.winners.values()) == {64} and not said(result)
    assert report(root)["compiles"] == sum(result.compiled.values()) + result.modules
    return root


@pytest.fixture(scope="module")
def validated(contended, tmp_path_factory):
    root = clone(contended, tmp_path_factory.mktemp("validated") / "root")
    return root, run(root, mode="validate")


def test_validate_corrects_what_contention_stored(contended, validated):
    root, result = validated
    print(*said(result), sep="\n")
    assert not result.compiled and report(root)["corrected"] == len(TUNED)
    third = run(root)
    for name, step in zip(TUNED, steps(*TUNED), strict=True):
        old, new = tunings(contended)[name], tunings(root)[name]
        assert (old.fact("contended"), new.fact("contended"), new.fact("validated")) == (True, False, True)
        assert third.winners[step] == block(new) != 64 and new.gpu and new.fact("sm_count")
    assert third.idle and not Store(root).verify().problems


def test_record_then_replay(validated, tmp_path):
    root = clone(validated[0], tmp_path / "root")
    database = database_of(root).read_bytes()
    result = run(root, *TUNED, *WITH_CALLBACKS, mode="replay", env={"CACHECTL_STRICT": "1"})
    assert result.idle and result.winners == dict.fromkeys(steps(*TUNED, *WITH_CALLBACKS), 64)
    assert database_of(root).read_bytes() == database
    # Only these were validated.
    assert 64 not in [block(tunings(root)[name]) for name in TUNED]


def test_validate_notices_another_process(contended, tmp_path):
    root = clone(contended, tmp_path / "root")
    with busy_gpu():
        result = run(root, "scale", mode="validate")
    assert "other process(es) use" in said(result)[0] and not tunings(root)["scale"].fact("validated")


def test_a_tuning_can_be_the_first_thing_that_triton_does(tmp_path):
    cold, warm = (run(tmp_path / "root", "scale", mode="track") for _ in range(2))
    assert cold.timed and warm.idle and not said(cold) + said(warm)
    assert not Store(tmp_path / "root").verify().problems


def test_an_empty_root_seeded_with_what_a_run_needs_passes_strict(contended, tmp_path):
    Store(contended).export(tmp_path / "needed.parquet", Selector(used_by="cold"))
    Store(tmp_path / "root").seed(tmp_path / "needed.parquet")
    assert run(tmp_path / "root", prefix=STRICT).idle
    missed = run(tmp_path / "root", "scale", "single", prefix=STRICT, swallow=True, check=False)
    assert missed.returncode == 3 and list(missed.errors) == steps("single")


def test_a_moved_cache_is_warm_and_invalidate_rebuilds_only_its_kernel(contended, tmp_path):
    source, root = clone(contended, tmp_path / "source"), tmp_path / "elsewhere" / "root"
    Store(source).export(tmp_path / "all.parquet")
    shutil.rmtree(source)
    Store(root).seed(tmp_path / "all.parquet")
    assert run(root).idle
    chosen = ("double", "scale", "gems_copy")
    Store(root).invalidate(Selector(chosen))
    result = run(root, mode="track")
    assert result.compiled == result.timed == dict.fromkeys(chosen, 3) and not result.modules
    assert set().union(*reasons(root).values()) == {"invalidated"}


def test_a_library_computes_the_same_from_a_used_only_seed_and_under_replay(tmp_path):
    def outputs(root, **options):
        result = workloads.run(tmp_path / root, "library", gpu=True, **options)
        assert not said(result)
        return {step: [each["output"] for each in seen] for step, seen in result.winners.items()}, result

    cold, _ = outputs("cold", mode="warmup")
    Store(tmp_path / "cold").export(tmp_path / "needed.parquet", Selector(used_by="last"))
    Store(tmp_path / "seeded").seed(tmp_path / "needed.parquet")
    seeded, result = outputs("seeded", mode="track")
    assert seeded == cold and result.idle
    assert outputs("empty", mode="replay", env={"CACHECTL_REPLAY": tmp_path / "needed.parquet"})[0] == cold


def test_the_timer_sees_a_short_kernel_behind_a_slow_launch(tmp_path):
    code = """
        import json, time, torch
        from cachectl.hooks.timing import device_timer

        small, large = (torch.rand(size, device="cuda") for size in (1 << 10, 1 << 24))

        def late():
            time.sleep(0.0005)
            small.mul_(1.0)

        launches = (late, lambda: small.mul_(1.0), lambda: large.mul_(1.0), lambda: small.sum().item())
        print(json.dumps([device_timer.quantiles(launch)[0] for launch in launches]))
    """
    late, prompt, long, synchronous = printed(script(tmp_path / "root", code))
    print(late, prompt, long, synchronous)
    assert late < 0.1 and 0 < prompt < long / 2 and synchronous > 0  # the launch alone takes 0.5 ms

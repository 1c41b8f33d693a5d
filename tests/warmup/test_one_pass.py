"""Where the GPU's load can be seen, workers take turns on it, and the parallel phase validates too."""

import json
import os

import pytest

from cachectl import Selector, Store
from tests import workloads
from tests.warmup.helpers import cachectl_in, lines_of, write

pytestmark = pytest.mark.frameworks

# Timings taken while another worker is inside its test say that 64 is the fastest; quiet ones say 256.
CONFTEST = """
    import json, os, sys, time, types
    from pathlib import Path
    import pytest

    sys.path.insert(0, os.environ["WORKLOADS"])
    cuda = types.SimpleNamespace(empty_cache=lambda: None)
    sys.modules["torch"] = types.SimpleNamespace(Tensor=type("Tensor", (), {}), cuda=cuda)
    import meter, program

    meter.options = program.parse([])

    def slowdown(block):
        time.sleep(0.005)
        is_disturbed = any(Path().glob("busy-*")) or os.environ.get("STUB_PROCESSES")
        return 1 if block == (64 if is_disturbed else 256) else 2

    meter.slowdown = slowdown

    def use_the_gpu():
        Path(f"busy-{os.getpid()}").touch()
        time.sleep(0.4)
        Path(f"busy-{os.getpid()}").unlink()

    @pytest.fixture
    def launch(request):
        def perform(step):
            use_the_gpu()
            winner = program.perform(step)
            use_the_gpu()
            seen = {"test": request.node.name, "winner": winner, "mode": os.environ["CACHECTL_MODE"]}
            print(json.dumps(seen), file=open("seen.jsonl", "a"), flush=True)

        return perform
"""
SHAPES = """
    import pytest

    @pytest.mark.parametrize("size", [16, 32, 48, 64, 16])
    def test_shape(launch, size):
        launch(f"scale:{size}")
"""


def warm_up(directory, *arguments, suite=SHAPES, root="root", code=0, **variables):
    write(directory, {"conftest.py": CONFTEST, "bench_it.py": suite})
    (directory / "seen.jsonl").unlink(missing_ok=True)
    path = os.pathsep.join([str(workloads.DIRECTORY / "bin"), os.environ["PATH"]])
    variables |= {"PATH": path, "HOME": directory, "WORKLOADS": workloads.DIRECTORY}
    return cachectl_in(directory, "warmup", "bench_it.py", "--root", root, *arguments, code=code, **variables)


def stored(root, kind="triton-autotune"):
    return [
        (entry.config["BLOCK"], entry.flag("validated")) for entry in Store(root).ls(Selector(kind=[kind]))
    ]


@pytest.fixture(scope="module")
def warmed(tmp_path_factory):
    directory = tmp_path_factory.mktemp("one-pass")
    return directory, warm_up(directory, "-n", 3, "--json", "-o", "cold.parquet").json


def test_the_suite_runs_once_and_no_timing_is_disturbed(warmed):
    directory, report = warmed
    assert [(line["mode"], line["winner"]) for line in lines_of(directory / "seen.jsonl")] == [
        ("warmup", 256)
    ] * 5
    assert stored(directory / "root") == [(256, True)] * 4
    assert [(phase["validated"], phase["skipped"]) for phase in report["phases"]] == [(4, False), (0, True)]
    assert (report["tunes"], report["warnings"]) == (4, [])


def test_an_upgrade_starts_from_the_bundle_and_revalidate_sweeps_the_rest(warmed, tmp_path):
    outcome = warm_up(tmp_path, "-n", 1, "--from", warmed[0] / "cold.parquet", "--top", 1)
    assert "Compiled 2, tuned 4 (4 from shortlists), validated 4" in outcome.out  # a kernel and its launcher
    assert "not needed" in outcome.out and stored(tmp_path / "root") == [(256, True)] * 4
    assert "Compiled 2, tuned 0, validated 4" in warm_up(tmp_path, "-n", 1, "--revalidate").out
    assert not any(entry.fact("shortlisted") for entry in Store(tmp_path / "root").ls())


def test_the_serial_phase_runs_only_what_was_disturbed_or_failed_and_corrects_its_record(tmp_path):
    suite = """
        import os

        def test_quiet(launch):
            launch("scale:16")

        def test_disturbed(launch, monkeypatch):
            if "warmup" in os.environ["CACHECTL_MODE"]:
                monkeypatch.setenv("STUB_PROCESSES", "GPU-Stub GPU, 1\\\\nGPU-Stub GPU, 2".replace("\\\\n", chr(10)))
            launch("scale:32")

        def test_failing(launch):
            assert "validate" in os.environ["CACHECTL_MODE"]
            launch("scale:48")
    """
    outcome = warm_up(tmp_path, "-n", 1, "--record", suite=suite)
    assert [tuple(line.values()) for line in lines_of(tmp_path / "seen.jsonl")] == [
        ("test_quiet", 256, "warmup,record"),
        ("test_disturbed", 64, "warmup,record"),
        ("test_disturbed", 256, "validate,record"),
        ("test_failing", 256, "validate,record"),
    ]
    assert stored(tmp_path / "root") == [(256, True)] * 3 and "failed;" not in outcome.err
    (records,) = json.loads((tmp_path / "root/recorded/default.json").read_text()).values()
    assert [record["kwargs"]["BLOCK"] for record in records.values()] == [256] * 3


def test_a_tuning_on_a_tests_own_thread_is_left_to_the_serial_phase(tmp_path):
    suite = """
        from concurrent.futures import ThreadPoolExecutor

        def test_it(launch):
            ThreadPoolExecutor().submit(launch, "scale:16").result()
    """
    report = warm_up(tmp_path, "-n", 2, "--json", suite=suite).json
    assert [phase["validated"] for phase in report["phases"]] == [0, 1]


def test_running_out_of_memory_beside_other_workers_is_left_to_the_serial_phase(tmp_path):
    suite = """
        import itertools, sys

        def test_it(launch):
            failures = itertools.count()
            sys.modules["torch"].cuda.memory_stats = lambda: {"num_ooms": next(failures)}
            launch("scale:16")
    """
    report = warm_up(tmp_path, "-n", 1, "--json", suite=suite).json
    assert [phase["validated"] for phase in report["phases"]] == [0, 1]


def test_tests_that_crashed_workers_never_reached_are_run_serially(tmp_path):
    suite = """
        import os, pytest

        @pytest.mark.parametrize("number", range(8))
        def test_it(number):
            if "warmup" in os.environ["CACHECTL_MODE"] and number > 0:
                os._exit(1)
    """
    report = warm_up(tmp_path, "-n", 2, "--json", "--", "--max-worker-restart=0", suite=suite).json
    assert report["phases"][0]["tests"]["done"] < 8
    assert report["phases"][1]["tests"] == {"total": 8, "done": 8, "failed": 0}


def test_a_test_that_never_pauses_holds_the_others_up_only_once(tmp_path):
    suite = """
        import os, time
        from pathlib import Path
        from cachectl.hooks.timing import turns

        def test_long():
            Path("started").touch()
            while not Path("done").exists():
                time.sleep(0.02)

        def test_tunings(launch):
            while not Path("started").exists():
                time.sleep(0.02)
            for turns._EXCLUSIVE_WAIT_SECONDS, step in ((0.1, "scale:16"), (10_000, "scale:32")):
                launch(step)
            Path("done").touch()
    """
    report = warm_up(tmp_path, "-n", 2, "--json", suite=suite).json
    assert [phase["validated"] for phase in report["phases"]] == [0, 2]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--from", "missing.parquet"], 1, "missing.parquet"),
        (["--from", "live"], 1, "holds no tunings"),
        (["--from", "live", "--revalidate"], 2, "run one after the other"),
        (["--top", "2"], 2, "name it with --from"),
    ],
)
def test_a_from_that_cannot_help_is_refused_before_any_test_runs(tmp_path, arguments, code, message):
    assert message in warm_up(tmp_path, *arguments, code=code).err
    assert not (tmp_path / "seen.jsonl").exists()

import json
import sys

import pytest

from tests.warmup.helpers import cachectl_in, lines_of, pytest_in, run, write

pytestmark = pytest.mark.slow

PLUGIN = ("-p", "cachectl.hooks.pytest_plugin")
BENCHMARK_BASE = """
    class BenchmarkBase:
        def profile(self, functor, *inputs, **kwargs):
            return {"latency_ms": functor(*inputs)}

        def compare(self, functors, *inputs):
            plan = {tag: each if isinstance(each, tuple) else (each, inputs) for tag, each in functors.items()}
            return {tag: {"latency_ms": functor(*args)} for tag, (functor, args) in plan.items()}
"""
OP_BASE = """
    class Op:
        def __call__(self, value):
            return value
"""
TILEOPS = {
    "benchmarks/benchmark_base.py": BENCHMARK_BASE,
    "tileops/ops/op_base.py": OP_BASE,
    "test_it.py": """
        import json, os
        from concurrent.futures import ThreadPoolExecutor
        from benchmarks.benchmark_base import BenchmarkBase
        from tileops.ops.op_base import Op
        from cachectl import hooks

        def test_it():
            seen = {
                "modes": sorted(hooks.installed_modes()),
                "ours": BenchmarkBase().profile(Op(), 2.0)["latency_ms"],
                "baseline": BenchmarkBase().profile(abs, -3.0)["latency_ms"],
                "tuner threads": os.environ.get("TILELANG_AUTO_TUNING_MAX_CPU_COUNT"),
                "other threads": ThreadPoolExecutor(100)._max_workers,
            }
            print(json.dumps(seen), file=open("seen.jsonl", "a"), flush=True)
    """,
}


def seen_in(project, *arguments, **variables):
    pytest_in(project, *PLUGIN, *arguments, **variables)
    return lines_of(project / "seen.jsonl")[-1]


@pytest.mark.parametrize(
    ("variables", "modes", "baseline", "threads"),
    [
        ({}, [], 3, None),
        ({"TILEOPS_WARMUP_MODE": 1}, ["warmup"], 0, "64"),
        ({"TILEOPS_WARMUP_MODE": 1, "TILEOPS_WARMUP_MAX_WORKERS": 3}, ["warmup"], 0, "3"),
        ({"TILEOPS_WARMUP_VALIDATE": 1}, ["validate"], 0, "64"),
        ({"FLAGGEMS_PERF_AUTOTUNE_RECORD_DIR": "recorded"}, ["record"], 3, None),
    ],
)
def test_the_old_variables_choose_the_mode(tmp_path, variables, modes, baseline, threads):
    expected = {
        "modes": modes,
        "ours": 2,
        "baseline": baseline,
        "tuner threads": threads,
        "other threads": 100,
    }
    assert seen_in(write(tmp_path, TILEOPS), **variables) == expected


def test_another_project_names_its_own_classes_or_none(tmp_path):
    project = write(tmp_path, TILEOPS | {"mine.py": "Kernel = type(abs)"})
    seen = seen_in(project, "-o", "cachectl_op_class=mine.Kernel", TILEOPS_WARMUP_MODE=1)
    assert (seen["ours"], seen["baseline"]) == (0, 3)
    seen = seen_in(project, "-o", "cachectl_benchmark_class=", TILEOPS_WARMUP_MODE=1)
    assert (seen["ours"], seen["baseline"]) == (2, 3)
    outcome = pytest_in(project, *PLUGIN, "-o", "cachectl_op_class=mine.Typo", TILEOPS_WARMUP_MODE=1)
    assert "baselines are profiled" in outcome.out and "Typo" in outcome.out


def test_compare_times_only_the_projects_own_operators(tmp_path):
    test = """
        from benchmarks.benchmark_base import BenchmarkBase
        from tileops.ops.op_base import Op

        def times(**functors):
            return [each["latency_ms"] for each in BenchmarkBase().compare(functors, 2).values()]

        def test_it():
            own = {"op": Op(), "pair": (Op(), [3]), "method": Op().__call__, "tileops_fused": lambda x: 4}
            assert times(torch=abs, **own) == [0, 2, 3, 2, 4]
            assert times(first=abs, second=abs) == [2, 2]  # either may hide an operator
    """
    pytest_in(write(tmp_path, TILEOPS | {"test_it.py": test}), *PLUGIN, TILEOPS_WARMUP_MODE=1)


def test_a_warm_up_counts_the_baselines_that_it_skips_and_can_include_them(tmp_path):
    test = """
        from benchmarks.benchmark_base import BenchmarkBase
        from tileops.ops.op_base import Op

        def baseline(value):
            print(value, file=open("ran.jsonl", "a"), flush=True)

        def test_it():
            BenchmarkBase().profile(baseline, 1)
            BenchmarkBase().compare({"op": Op(), "torch": baseline, "triton": baseline}, 2)
    """
    project = write(tmp_path, TILEOPS | {"test_it.py": test})
    command = ("warmup", "test_it.py", "-n", 1, "--root", tmp_path / "root")
    summary = cachectl_in(project, *command, "--no-validate").out
    assert "Skipped 3 baselines, whose kernels stay cold; --baselines includes them." in summary
    result = json.loads(cachectl_in(project, *command, "--json").out)
    assert result["skipped_baselines"] == 3  # though both phases skip them
    assert not lines_of(project / "ran.jsonl")
    assert "stay cold" not in cachectl_in(project, *command, "--no-validate", "--baselines").out
    assert lines_of(project / "ran.jsonl") == [1, 2, 2]


def test_all_patches_are_undone_at_the_end(tmp_path):
    script = f"""if True:
        import gc, os, pytest
        from benchmarks.benchmark_base import BenchmarkBase
        from cachectl import hooks

        def state():
            variables = {{k: v for k, v in os.environ.items() if k.startswith(("CACHECTL", "TILE"))}}
            return BenchmarkBase.profile, hooks.installed_modes(), variables, gc.get_freeze_count() > 10_000

        before = state()
        assert pytest.main(list({PLUGIN})) == 0
        assert state() == before
    """
    run([sys.executable, "-c", script], write(tmp_path, TILEOPS), 0, {"TILEOPS_WARMUP_MODE": 1})
    assert lines_of(tmp_path / "seen.jsonl")[0]["baseline"] == 0


def test_memory_is_released_after_each_test_even_one_that_failed(tmp_path):
    files = {
        "torch.py": """
            import gc, types, weakref

            tensors = weakref.WeakSet()
            gc.disable()

            def empty_cache():
                print(len(tensors), file=open("alive.jsonl", "a"), flush=True)

            cuda = types.SimpleNamespace(empty_cache=empty_cache)

            class Tensor:
                def __init__(self):
                    self.cycle = self
                    tensors.add(self)
        """,
        "test_it.py": """
            import torch

            def test_passes():
                torch.Tensor()

            def test_runs_out_of_memory():
                held = torch.Tensor()
                raise MemoryError
        """,
    }
    outcome = pytest_in(write(tmp_path, files), *PLUGIN, code=1, TILEOPS_WARMUP_MODE=1)
    assert lines_of(tmp_path / "alive.jsonl") == [0, 0]
    assert "warning" not in outcome.out


def test_a_misspelt_mode_stops_pytest_with_one_line(tmp_path):
    assert "'wramup' is not a mode" in pytest_in(tmp_path, *PLUGIN, code=4, CACHECTL_MODE="wramup").err

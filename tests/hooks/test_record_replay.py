"""The record and replay protocol. `test_frameworks.py` takes all three tuners through it."""

import json

import pytest

from cachectl import Store
from cachectl.runs.settings import LEGACY_RECORD, LEGACY_REPLAY
from tests import workloads
from tests.hooks.support import (
    PRELUDE,
    TRITON_PRELUDE,
    edited_workloads,
    markers,
    printed,
    report,
    said,
    script,
    tunings,
)

pytestmark = pytest.mark.frameworks

KERNEL = "kernels_triton::scale"
KEY = json.dumps(["4096", "'torch.float32'", "'torch.float32'"])


def recorded(root, op="default"):
    return json.loads((root / "recorded" / f"{op}.json").read_text())


def config(block, **more):
    return {"kwargs": {"BLOCK": block}, "num_warps": block // 64, **more}


def test_the_older_variables_and_file_format(warm, tmp_path):
    env = {"CACHECTL_ROOT": None, "CACHECTL_STORE": warm / ".cachectl", "FLAGGEMS_PERF_CURRENT_OP": "blas"}
    workloads.run(warm, "scale", "single", mode="track", env=env | {LEGACY_RECORD: tmp_path / "recorded"})
    defaults = {"num_stages": 3, "num_ctas": 1, "maxnreg": None}
    assert recorded(tmp_path, "blas") == {
        KERNEL: {KEY: config(128, **defaults)},  # from a warm cache
        "kernels_triton::single": {KEY: config(64, **defaults)},
    }
    (tmp_path / "recorded" / "blas.json").write_text(json.dumps({KERNEL: {KEY: config(64)}}))
    env |= {LEGACY_REPLAY: tmp_path / "recorded"}
    assert workloads.run(warm, "scale", mode="track", env=env).winners == {"scale": 64}
    other_op = workloads.run(warm, "scale", mode="track", env=env | {"FLAGGEMS_PERF_CURRENT_OP": " "})
    assert markers(other_op) == ["record_missing"]


def test_records_survive_a_hard_exit_and_follow_the_op(empty):
    code = """
        steps("scale")
        os.environ["CACHECTL_OP"] = "../second"
        steps("scale:8192")
        os._exit(1)
    """
    script(empty, code, TRITON_PRELUDE, mode="record", check=False)
    assert list(recorded(empty)[KERNEL]) == [KEY] and "8192" in str(recorded(empty, ".._second"))


def test_records_merge_whatever_their_order(empty, tmp_path):
    ranks = [(("clear", "scale"), 64), (("clear", "scale:8192"), 256)]
    files = []
    for order in (ranks, ranks[::-1]):
        op = f"op{len(files)}"
        env = {"CACHECTL_RUN": op, "CACHECTL_OP": op, "TRITON_CACHE_AUTOTUNING": "0"}
        results = [workloads.run(empty, *steps, mode="record", env=env, fastest=won) for steps, won in order]
        (conflict,) = said(results[1])
        assert "processes disagree on clear(4096" in conflict and report(empty)["warnings"]
        files.append((empty / "recorded" / f"{op}.json").read_text())
    assert json.loads(files[0]) == json.loads(files[1]) and len(json.loads(files[0])[KERNEL]) == 2


def test_a_later_run_records_anew_and_undoably(warm):
    workloads.run(warm, "scale", mode="validate,record", fastest=256)
    assert recorded(warm)[KERNEL][KEY]["kwargs"] == {"BLOCK": 256}
    Store(warm).undo()
    assert recorded(warm)[KERNEL][KEY]["kwargs"] == {"BLOCK": 128}


def test_a_broken_file_is_not_overwritten(warm):
    (warm / "recorded" / "default.json").write_text('{"a::b": {')
    (warning,) = said(workloads.run(warm, "scale", mode="record"))
    assert "not valid JSON" in warning and (warm / "recorded" / "default.json").read_text() == '{"a::b": {'


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (None, "record_missing"),
        ({KERNEL: {"[]": config(64)}}, "key_missing"),
        ({"another::kernel": {KEY: config(64)}}, "key_missing"),
        ('{"cut', "load_JSONDecodeError"),
        ({KERNEL: {KEY: {"num_warps": 1}}}, "deserialize_KeyError"),
        ({KERNEL: {KEY: [64]}}, "deserialize_TypeError"),
        ({KERNEL: {KEY: config(512)}}, "deserialize_NotACandidate"),
        ({KERNEL: {KEY: config(65)}}, "compile_CompilationError"),
    ],
)
def test_every_fallback_prints_its_marker_and_the_job_goes_on(warm, text, reason):
    file = warm / "recorded" / "default.json"
    file.unlink()
    if text:
        file.write_text(text if isinstance(text, str) else json.dumps(text))
    result = workloads.run(warm, "scale", mode="replay")
    assert (markers(result), result.winners, report(warm)["fallbacks"]) == ([reason], {"scale": 128}, 1)


def test_an_unrecorded_shape_is_tuned_and_counted_or_refused(warm):
    strict = workloads.run(warm, "scale:8192", mode="replay", env={"CACHECTL_STRICT": "1"}, swallow=True)
    assert strict.idle and "scale(8192, 2 x float32)" in strict.errors["scale:8192"]
    lenient = workloads.run(warm, "scale:8192", mode="replay")
    assert markers(strict) == markers(lenient) == ["key_missing"] and lenient.timed == {"scale": 3}
    assert [miss["reason"] for miss in report(warm)["misses"]] == ["key_missing", "new shape"]


def test_strict_replay_of_a_winner_that_left_the_list_names_kernel_and_key(warm, tmp_path):
    edited = edited_workloads(tmp_path, "meter.py", "(64, 128, 256)", "(64, 256)")
    env = {"CACHECTL_STRICT": "1"}
    error = workloads.run(warm, "scale", mode="replay", env=env, directory=edited, swallow=True).errors[
        "scale"
    ]
    assert "scale(4096, 2 x float32)" in error and "deserialize_NotACandidate" in error


def test_a_state_made_without_hooks_is_replayed_under_another_compiler(empty, tmp_path):
    workloads.run(tmp_path / "first", "scale", fastest=256)
    env = {"CACHECTL_REPLAY": tmp_path / "first", "DISABLE_LLVM_OPT": "1"}
    result = workloads.run(empty, "scale", mode="replay", env=env)
    assert (result.winners, result.compiled, result.timed) == ({"scale": 256}, {"scale": 1}, {})
    assert not tunings(empty)


def test_in_one_state_a_record_comes_before_a_stored_tuning(warm):
    (warm / "recorded" / "default.json").write_text(json.dumps({KERNEL: {KEY: config(64)}}))
    result = workloads.run(warm, "scale", mode="replay", env={"CACHECTL_REPLAY": warm})
    assert result.winners == {"scale": 64} and "records come first" in said(result)[0]


@pytest.mark.parametrize("state", ["no-such-snapshot", "/no/such.parquet"])
def test_a_missing_state(warm, state):
    assert markers(workloads.run(warm, "scale", mode="replay", env={"CACHECTL_REPLAY": state})) == [
        "record_missing"
    ]


def test_the_real_blas_file_loads_and_pins(empty, corpus):
    code = """
        import stub_gpu, triton, triton.language as tl

        class Float16:
            __repr__ = lambda self: "torch.float16"

        def mv_kernel(A, B, C, M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
            tl.store(C, 0.0)

        mv_kernel.__module__ = "flag_gems.ops.mv"
        configs = [
            triton.Config({"BLOCK_M": m, "BLOCK_N": n}, num_warps=warps, num_stages=stages)
            for m in (32, 64, 128) for n in (1, 2, 4, 8) for warps in (4, 8) for stages in (3, 4)
        ]
        tuner = triton.autotune(configs, key=["M", "N"])(triton.jit(mv_kernel))
        stub_gpu.Tensor.dtype = Float16()
        tuner[1,](*[stub_gpu.Tensor()] * 3, 512, 512)
        print(json.dumps([tuner.best_config.kwargs, meter.timed]))
    """
    env = {"CACHECTL_REPLAY": corpus / "gpu" / "recorded" / "blas.json"}
    done = script(empty, code, TRITON_PRELUDE, mode="replay", env=env)
    assert (printed(done), markers(done)) == ([{"BLOCK_M": 128, "BLOCK_N": 4}, {}], [])


@pytest.mark.parametrize(
    "text", ['{"name": "a package", "private": true}', "[1, 2]", '{"a::b": {', "{ // notes"]
)
def test_another_file_among_the_records_costs_no_pin(warm, text):
    (warm / "recorded" / "other.json").write_text(text)
    result = workloads.run(warm, "scale", mode="replay", env={"CACHECTL_STRICT": "1"})
    assert (markers(result), report(warm)["pinned"]) == ([], 1)


def test_candidates_that_differ_only_in_a_rare_field_or_a_function_are_told_apart(empty):
    code = """
        import kernels_triton, stub_gpu, triton
        tensors, hooked = (stub_gpu.Tensor(), stub_gpu.Tensor()), []
        fill = kernels_triton.fill
        if not os.path.exists("edited.ttir"):
            open("edited.ttir", "w").write(fill.warmup(*tensors, 8, BLOCK=64, grid=(1,)).asm["ttir"])
        lists = [
            [triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 64}, ir_override=os.path.abspath("edited.ttir"))],
            [triton.Config({"BLOCK": 64}, pre_hook=lambda args: None) for _ in range(2)],
        ]
        won = []
        for size, configs in zip((8, 24), lists):
            meter.slowdown = lambda block, times=iter([2.0, 1.0]): next(times)
            tuner = triton.autotune(configs, key=["n"])(fill)
            stub_gpu.launch(tuner, size, None)
            won.append([config is tuner.best_config for config in configs])
        print(json.dumps(won))
    """
    for mode, env in (("record", {}), ("replay", {"CACHECTL_STRICT": "1"})):
        assert printed(script(empty, code, TRITON_PRELUDE, mode=mode, env=env)) == [[False, True]] * 2


def test_namesakes_in_two_modules_keep_their_own_records(empty):
    source = """
import stub_gpu, triton, triton.language as tl

@triton.autotune(stub_gpu.configs(), key=["n"])
@triton.heuristics({"EVEN": lambda args: True})
@triton.jit
def kernel(src, dst, n, EVEN: tl.constexpr, BLOCK: tl.constexpr):
    tl.store(dst, VALUE)
"""
    for name, value in (("first", "1.0"), ("second", "2.0")):
        (workloads.scratch(empty) / f"{name}.py").write_text(source.replace("VALUE", value))
    code = """
        import first, second, stub_gpu
        won = []
        for module, meter.options.fastest in ((first, 64), (second, 256)):
            won.append(stub_gpu.launch(module.kernel, 8, None))
        print(json.dumps(won))
    """
    for mode in ("record", "replay"):
        done = script(empty, code, TRITON_PRELUDE, mode=mode)
        assert (printed(done), said(done), markers(done)) == ([64, 256], [], [])


def test_a_tilelang_record_without_a_time_is_timed_once(empty):
    (empty / "recorded").mkdir(parents=True)
    record = {"kernels_tilelang::double": {json.dumps(["n=4096"]): {"kwargs": {"block": 64}}}}
    (empty / "recorded" / "default.json").write_text(json.dumps(record))
    code = """
        import kernels_tilelang
        kernel = kernels_tilelang.double(4096)
        print(json.dumps([kernel.config, kernel.latency, sum(meter.timed.values())]))
    """
    assert printed(script(empty, code, PRELUDE, mode="replay")) == [{"block": 64}, 1.5, 1]

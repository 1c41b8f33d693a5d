"""Miss reasons and hard conditions, with the framework that starts quickest."""

import base64
import os
import re
import shutil
from types import SimpleNamespace

import pytest

from cachectl import Selector, Store
from cachectl.formats import installed
from cachectl.store.facts import journal
from tests import workloads
from tests.hooks.support import (
    TRITON_PRELUDE,
    block,
    edited_workloads,
    printed,
    read_only_copy,
    reasons,
    report,
    said,
    script,
    tunings,
)
from tests.support import COMMAND, cachectl, digests, one, tree

pytestmark = pytest.mark.frameworks

TUNING, KERNEL = ("triton-autotune", "scale"), ("triton-kernel", "scale")
FILL = ("triton-kernel", "fill")


def test_tunings_are_stored_though_triton_would_not(empty):
    default = {"TRITON_CACHE_AUTOTUNING": None}
    workloads.run(empty, "scale", mode="track", env=default)
    assert workloads.run(empty, "scale", mode="track", env=default).idle
    assert workloads.run(empty, "scale").idle
    assert workloads.run(empty, "scale", mode="track", env={"TRITON_CACHE_AUTOTUNING": "0"}).timed
    assert reasons(empty) == {TUNING: {"not cacheable"}}


def test_the_driver_may_start_inside_the_first_tuning(empty):
    """The real one starts at its first use, and then looks its own module up in the same cache."""
    code = """
        import stub_gpu, triton
        target = stub_gpu.Driver.get_current_target

        def start_and_get_target(driver):
            stub_gpu.Driver.get_current_target = target
            driver.launcher_cls(None, None)
            return target(driver)

        stub_gpu.Driver.get_current_target = start_and_get_target
        steps("scale")
    """
    assert not said(script(empty, code, TRITON_PRELUDE, mode="track"))
    assert not Store(empty).verify().problems and workloads.run(empty, "scale").idle


def test_a_kernel_first_launched_during_anothers_tuning_is_no_losing_candidate(empty):
    code = """
        import kernels_triton, stub_gpu
        tensors = stub_gpu.Tensor(), stub_gpu.Tensor()
        kernels_triton.scale.pre_hook = lambda *a, **k: kernels_triton.fill[1,](*tensors, 4096, BLOCK=512)
        steps("scale", "fill")
    """
    script(empty, code, TRITON_PRELUDE, mode="track")
    needed = Store(empty).ls(Selector(kind=["triton-kernel"], used_by="last"))
    assert sorted(entry.function for entry in needed) == ["fill", "scale"]


def test_other_gpu(warm):
    workloads.run(warm, "triton", mode="track", arch=80)
    assert reasons(warm) == {miss: {"other GPU"} for miss in (TUNING, KERNEL, FILL)}
    assert report(warm)["misses"][0]["detail"] == "it is cached for sm_90"


def test_compiler_changed(warm):
    workloads.run(warm, "triton", mode="track", env={"DISABLE_LLVM_OPT": "1"})
    assert reasons(warm) == {miss: {"compiler changed"} for miss in (TUNING, KERNEL, FILL)}


def test_an_entry_made_without_hooks_explains_a_miss_and_keeps_its_unknown_origin(empty):
    workloads.run(empty, "triton")
    workloads.run(empty, "scale", "scale:8192", mode="track")
    assert reasons(empty) == {TUNING: {"new shape"}}
    origins = {e.arguments[:4]: e.gpu for e in Store(empty).ls("scale") if e.kind == "triton-autotune"}
    assert origins == {"4096": None, "8192": "Stub GPU"}


def test_another_models_winner_is_used_with_a_warning(warm):
    result = workloads.run(warm, "scale", mode="track", gpu_name="Other GPU")
    (warning,) = said(result)
    assert result.idle and "was tuned on Stub GPU, and this is Other GPU" in warning


def test_a_build_is_known_by_its_content(tmp_path, monkeypatch):
    found = []
    for number, content in enumerate([b"one build", b"one build", b"another"]):
        library = tmp_path / str(number) / "compiler_" / "libcompiler.so"
        library.parent.mkdir(parents=True)
        library.write_bytes(content)
        (library.parent / "__init__.py").write_text("raise ImportError('must not be imported')")
        monkeypatch.syspath_prepend(tmp_path / str(number))
        monkeypatch.setitem(installed.MANAGED, "compiler_", SimpleNamespace(native_libraries=["lib*.so"]))
        found.append(installed.installed_build("compiler_"))
    assert None is not found[0] == found[1] != found[2]


def test_damaged_entries_are_set_aside_and_rebuilt(warm):
    kernel, tuning, module = one(warm, *FILL), one(warm, *TUNING), one(warm, "triton-module")
    os.truncate(f"{kernel.path}/fill.cubin", 100)  # Triton would hand this to the driver
    os.truncate(f"{tuning.path}/scale.autotune.json", 10)
    os.truncate(module.path, 100)
    result = workloads.run(warm, "triton", mode="track")
    assert (result.compiled, result.timed, result.modules) == ({"fill": 1}, {"scale": 3}, 1)
    assert set(map(frozenset, reasons(warm).values())) == {frozenset({"damaged"})} and len(reasons(warm)) == 3
    assert [record.operation for record in Store(warm).log()] == ["set aside"] * 3
    assert not Store(warm).verify().problems and workloads.run(warm, "triton").idle


def test_a_moved_cache_is_named_as_the_cause(empty, tmp_path):
    workloads.run(tmp_path / "before", "fill", mode="track")
    shutil.move(tmp_path / "before", empty)
    workloads.run(empty, "fill", mode="track")
    (miss,) = report(empty)["misses"]
    assert miss["reason"] == "damaged" and "verify --repair" in miss["detail"]


def test_a_gap_within_noise_keeps_the_winner_and_updates_its_latency(warm):
    result = workloads.run(warm, "scale", mode="validate", fastest=64, gap=0.02, latency=2)
    stored = tunings(warm)["scale"]
    assert (result.winners, block(stored), stored.latency_ms) == ({"scale": 128}, 128, pytest.approx(2.04))
    assert stored.fact("validated") and report(warm)["corrected"] == 0
    assert workloads.run(warm, "scale").winners == {"scale": 128}


def test_a_stored_winner_that_no_longer_compiles_is_tuned_again_once(warm):
    cachectl("invalidate", "--root", warm, "scale", "--kind", "triton-kernel")
    result = workloads.run(warm, "scale", mode="track", broken=128, fastest=256)
    (miss,) = [miss for miss in report(warm)["misses"] if miss["kind"] == "triton-autotune"]
    assert result.winners == {"scale": 256} and "no longer compiles (OutOfResources" in miss["detail"]
    assert workloads.run(warm, "scale", broken=128).idle


def test_a_changed_list_of_configs_is_tuned_again_once(warm, tmp_path):
    edited = edited_workloads(tmp_path, "meter.py", "(64, 128, 256)", "(64, 256)")
    assert workloads.run(warm, "scale", mode="track", directory=edited).timed == {"scale": 2}
    assert [miss["detail"] for miss in report(warm)["misses"]] == ["the list of configs differs"]
    assert workloads.run(warm, "scale", mode="track", directory=edited).idle


def test_a_fault_in_the_call_does_not_cost_the_stored_winner(warm):
    code = """
        import kernels_triton, stub_gpu
        kernels_triton.scale[1,](stub_gpu.Tensor(), stub_gpu.Tensor(), 4096, no_such_argument=1)
    """
    before = tunings(warm)["scale"].mark
    done = script(warm, code, TRITON_PRELUDE, mode="track", check=False)
    assert re.search(r"^\w*Error: .*no_such_argument", done.stderr, re.M) and not said(done)
    assert tunings(warm)["scale"].mark == before


def test_a_bad_winner_is_invalidated_by_its_config(warm):
    workloads.run(warm, "scale:8192", mode="track", fastest=256)
    cachectl("invalidate", "--root", warm, "--config", "BLOCK=256")
    assert workloads.run(warm, "scale", "scale:8192", mode="track").timed == {"scale": 3}
    assert reasons(warm) == {TUNING: {"invalidated"}}


def test_values_that_json_cannot_hold_are_stored_recorded_and_replayed(empty):
    code = """
        import stub_gpu, triton, triton.language as tl

        @triton.autotune([triton.Config({"BLOCK": b, "PAIR": (1, 2)}) for b in (64, 128)], key=["KIND"])
        @triton.jit
        def odd(src, dst, n, KIND: tl.constexpr, PAIR: tl.constexpr, BLOCK: tl.constexpr):
            tl.store(dst, 1)

        print(json.dumps([stub_gpu.launch(odd, 8, None, KIND=tl.float16), sum(meter.timed.values())]))
    """
    done = script(empty, code, TRITON_PRELUDE, mode="record")
    assert (printed(done), said(done)) == ([128, 2], [])
    assert reasons(empty)["triton-autotune", "odd"] == {"first time"}
    for mode in ("track", "replay"):
        assert printed(script(empty, code, TRITON_PRELUDE, mode=mode)) == [128, 0]


def test_a_candidate_timed_as_nan_never_wins(empty):
    code = """
        meter.slowdown = {64: float("nan"), 128: 2.0, 256: 1.0}.get
        print(json.dumps(steps("scale")))
    """
    assert printed(script(empty, code, TRITON_PRELUDE, mode="track")) == [256]
    assert workloads.run(empty, "scale").winners == {"scale": 256}


def test_the_cache_is_found_at_each_use(empty, tmp_path):
    code = f"""
        steps("fill")
        os.environ["TRITON_CACHE_DIR"] = {str(tmp_path / "moved" / "triton")!r}
        steps("scale")
    """
    script(empty, code, TRITON_PRELUDE, mode="track")
    directories = (empty / "triton", tmp_path / "moved/triton")
    functions = [{entry.function for entry in Store(empty).ls(state=each)} for each in directories]
    assert functions == [{"fill", None}, {"scale", None}]
    assert tunings(tmp_path / "moved")["scale"].gpu == "Stub GPU"


def test_strict_works_on_a_read_only_cache(warm):
    with read_only_copy(warm) as (root, stranger):
        run = [*stranger, *COMMAND, "run", "--strict", "--"]
        options = {"prefix": run, "env": {"HOME": None}, "check": False}
        passed = workloads.run(root, "triton", **options)
        assert (passed.returncode, passed.idle, len(said(passed))) == (0, True, 1)
        assert workloads.run(root, "scale:8192", swallow=True, **options).returncode == 3


@pytest.mark.parametrize("error", ["ENOSPC", "EDQUOT"])
def test_a_full_disk_gives_one_warning(warm, error):
    code = f"""
        import errno

        def full(event, arguments):
            writes = event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
            path = str(arguments[0]) if writes else ""
            if path.startswith(os.environ["CACHECTL_ROOT"]) and not os.path.isdir(path):
                raise OSError(errno.{error}, os.strerror(errno.{error}), path)

        sys.addaudithook(full)
        print(json.dumps(steps("scale", "scale:77", "single")))
    """
    before = tree(warm, own_files=True)
    done = script(warm, code, TRITON_PRELUDE, mode="record")
    assert (printed(done), len(said(done))) == ([128, 128, 64], 1)
    assert tree(warm, own_files=True) == before


@pytest.mark.parametrize(("options", "advice"), [("rw", "invalidate"), ("rw,noexec", "/ is mounted noexec")])
def test_a_whole_entry_that_does_not_load_is_left_alone(warm, tmp_path, options, advice):
    (tmp_path / "mounts").write_text(f"disk / ext4 {options} 0 0\n")
    code = f"""
        import cachectl.machine.mounts, triton.runtime.build as build
        cachectl.machine.mounts.MOUNT_TABLE = {str(tmp_path / "mounts")!r}
        load, failures = build._load_module_from_path, [ImportError("failed to map segment")]

        def fail_once(*args):
            if failures:
                raise failures.pop()
            return load(*args)

        build._load_module_from_path = fail_once
        steps("fill")
    """
    (warning,) = said(script(warm, code, TRITON_PRELUDE, mode="track"))
    assert advice in warning and not Store(warm).log()


def test_a_fault_in_the_hooks_gives_one_warning(empty):
    code = """
        from cachectl.hooks.serve import serving, winners
        serving.serve = winners.serve_tuning = lambda *args: 1 / 0
        print(json.dumps(steps("scale", "fill")))
    """
    done = script(empty, code, TRITON_PRELUDE, mode="track")
    (warning,) = said(done)
    assert printed(done) == [128, None] and "ZeroDivisionError" in warning
    assert report(empty)["unwatched"] == ["triton"]


def test_programs_that_tritons_own_switch_crashes_work_after_cachectl_env(empty):
    code = """
        import stub_gpu, triton, triton.language as tl
        size, timed = int(os.environ["SIZE"]), []

        @triton.jit
        def fill(src, dst, n, D: tl.constexpr, BLOCK: tl.constexpr):
            tl.store(dst, 1.0)

        @triton.jit
        def limited(src, dst, n, D: tl.constexpr, BLOCK: tl.constexpr):
            tl.static_assert(D * BLOCK <= 8192)

        with_tuples = [triton.Config({"BLOCK": block, "D": (1, 2)}) for block in (64, 128)]
        for function, configs, key, keywords in [
            (fill, stub_gpu.configs()[:2], "D", {"D": tl.float16}),
            (fill, with_tuples, "n", {}),
            (limited, stub_gpu.configs()[:2], "n", {"D": size}),
            (fill, stub_gpu.configs()[:2], "n", {"D": 1}),
        ]:
            meter.timed.clear()
            stub_gpu.launch(triton.autotune(configs, key=[key])(function), 8, None, **keywords)
        print(sum(meter.timed.values()))
    """
    env = Store(empty).env()
    assert [printed(script(empty, code, TRITON_PRELUDE, env=env | {"SIZE": n})) for n in (32, 128)] == [2, 0]


def test_a_large_cache_is_not_listed_for_the_reason_of_a_miss(warm, tmp_path):
    for number in range(600):
        (warm / "triton" / base64.b32encode(number.to_bytes(32, "big")).decode().rstrip("=")).mkdir()
    edited = edited_workloads(tmp_path, "kernels_triton.py", "* 3.0", "* 4.0")
    code = f"""
        sys.path.insert(0, {str(edited)!r})
        from cachectl.formats.triton.format import Triton
        Triton.scan = None
        steps("scale", "fill:77", "single")
    """
    assert not said(script(warm, code, TRITON_PRELUDE, mode="track"))
    found = reasons(warm)
    assert (found[TUNING], found[FILL]) == ({"source changed"}, {"new shape"})
    assert "made without hooks were not searched" in cachectl("report", "--root", warm).out


def test_many_validations_leave_a_few_files_and_one_undo_takes_them_back(empty):
    shapes = [f"scale:{16 * n}" for n in range(1, 13)]
    workloads.run(empty, *shapes, mode="record")
    before = digests(empty)
    workloads.run(empty, *shapes, mode="validate,record", fastest=256)
    assert digests(empty) != before and [record.replaced for record in Store(empty).log()] == [24]
    assert [len(Store(empty).history.files(folder)) for folder in ("log", "manifests", "packs")] == [1, 1, 1]
    Store(empty).undo()
    assert digests(empty) == before


def test_a_hooked_run_drops_the_facts_of_deleted_entries(warm):
    for entry in Store(warm).ls("scale"):
        if entry.family == "triton":
            shutil.rmtree(entry.path)
    path = warm / "triton" / ".cachectl" / "facts.jsonl"
    path.write_text(path.read_text() + '["0/gone",{}]\n' * 30_000)
    workloads.run(warm, "fill", mode="track")
    assert len(journal.load(str(path))) == 2  # the kernel and its launcher


def test_another_ptxas_is_named(warm):
    version = "Cuda compilation tools, release 12.8, V12.8.1"
    workloads.run(warm, "fill", mode="track", env={"TRITON_MOCK_PTX_VERSION": version})
    (miss,) = report(warm)["misses"]
    assert re.fullmatch(r"ptxas was [\d.]+ and is 12.8.1; compare with \w{8}", miss["detail"])

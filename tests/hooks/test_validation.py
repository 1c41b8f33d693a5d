"""Validation with the real tuners: under noise, and beside other users of the GPU."""

import pytest

from cachectl import Selector, Store
from tests import workloads
from tests.hooks.support import (
    PRELUDE,
    TRITON_PRELUDE,
    block,
    printed,
    report,
    said,
    script,
    tunings,
    wait_until,
)
from tests.support import cachectl

pytestmark = pytest.mark.frameworks

TUNED = ("double", "scale", "gems_copy")
OURS = "GPU-Stub GPU, 11, 600 MiB\n"


def trust(root):
    entry = tunings(root)["scale"]
    return entry.fact("contended"), entry.fact("validated")


def test_noise_changes_no_winner_and_a_tenth_changes_all(empty):
    code = f"""
        import cachectl.hooks
        meter.options.gap, seen = 0, []
        for seed in range(6):
            meter.options.noise = seed
            if seed == 5:
                meter.options.gap = 0.1
                meter.options.fastest = min(set(meter.BLOCKS) - set(seen[0]), default=64)
            os.environ["CACHECTL_RUN"] = f"run{{seed}}"
            undo = cachectl.hooks.install("validate" if seed else "track")
            seen.append(steps(*{TUNED}))
            undo()
        print(json.dumps([seen, meter.options.fastest]))
    """
    (first, *validated, last), fastest = printed(script(empty, code, PRELUDE))
    assert validated == [first] * 4 and last == [fastest] * 3
    assert [report(empty, f"run{seed}")["validated"] for seed in range(1, 6)] == [3] * 5
    assert [block(tunings(empty)[name]) for name in TUNED] == last


def test_pending_validates_each_tuning_once_per_gpu_model(warm):
    def timed(**options):
        pending = {"CACHECTL_VALIDATE": "pending"}
        return workloads.run(warm, "scale", mode="validate", env=pending, **options).timed

    assert timed()
    workloads.run(warm, "scale", mode="warmup")
    assert not timed() and trust(warm) == (False, True)
    assert timed(gpu_name="Other GPU") and tunings(warm)["scale"].gpu == "Other GPU"


@pytest.mark.parametrize(
    ("load", "processes", "expected", "warning"),
    [
        ("0 %, 620 MiB", OURS + "GPU-other, 13, 9000 MiB\n", (False, True), None),
        ("0 %, 620 MiB", "", (False, True), None),
        ("0 %, 1200 MiB", OURS * 2, (True, False), "1 other process(es) use Stub GPU"),
        ("97 %, 620 MiB", "", (True, False), "keeps Stub GPU 97% busy"),
        ("0 %, 40000 MiB", "", (True, False), "holds at least 40.3 GB of Stub GPU"),
        ("0 %, 1500 MiB", OURS, (True, False), "holds at least"),
        ("[N/A], [Insufficient Permissions]", "", (None, None), "does not say how busy Stub GPU is"),
    ],
)
def test_quiet_means_known_to_be_quiet(warm, load, processes, expected, warning):
    result = workloads.run(
        warm, "scale", mode="validate", env={"STUB_LOAD": load, "STUB_PROCESSES": processes}
    )
    assert trust(warm) == expected and report(warm)["validations"][0]["quiet"] is expected[1]
    assert [warning in line for line in said(result)] == ([True] if warning else [])


def test_without_nvidia_smi_a_wrong_winner_is_replaced_but_not_called_validated(warm):
    code = """
        import stub_gpu
        os.environ["PATH"] = os.environ["PATH"].partition(os.pathsep)[2]  # the first has the stub of nvidia-smi
        meter.options.fastest = 256
        print(json.dumps(steps("scale")))
    """
    assert printed(script(warm, code, PRELUDE, mode="validate")) == [256]
    assert block(tunings(warm)["scale"]) == 256 and trust(warm) == (None, None)
    assert [entry.to_json()["contended"] for entry in Store(warm).ls("scale") if entry.latency_ms] == [
        None
    ] * 2


def test_a_busy_gpu_never_overrules_a_quiet_one(warm):
    workloads.run(warm, "scale", mode="validate")
    result = workloads.run(warm, "scale", mode="validate", env={"STUB_PROCESSES": OURS * 2}, fastest=256)
    assert result.winners == {"scale": 128} and block(tunings(warm)["scale"]) == 128
    assert trust(warm) == (False, True) and "not marked as validated" in said(result)[0]
    assert tunings(warm)["scale"] in Store(warm).ls(Selector(used_by="last"))


def test_the_gpu_is_held_across_caches_while_timing_and_not_while_compiling(warm, tmp_path):
    def beside(stall):
        (directory := tmp_path / stall).mkdir()
        holder = workloads.start(directory / "root", "scale", mode="validate", **{stall: directory})
        holder_environment = {"CACHECTL_LOCK_TIMEOUT": "0.1", "TMPDIR": workloads.scratch(directory / "root")}
        wait_until((directory / f"stalled-{holder.pid}").exists, holder)
        result = workloads.run(warm, "scale", mode="validate", env=holder_environment)
        (directory / "go").touch()
        workloads.finish(holder)
        assert trust(directory / "root") == (False, True)
        return holder.pid, said(result)

    pid, lines = beside("stall_timing")
    assert f"pid {pid} " in lines[0] and "has kept Stub GPU" in lines[0] and trust(warm) == (None, None)
    assert beside("stall")[1] == [] and trust(warm) == (False, True)


def test_a_candidate_that_fails_to_compile_is_tried_once(empty):
    def failures(**variables):
        result = workloads.run(empty, *TUNED, mode="validate", env=variables, broken=64)
        assert result.timed.keys() == set(TUNED)
        return sorted(line.split()[1] for line in result.stdout.splitlines() if line.startswith("BROKEN "))

    assert failures(STUB_PROCESSES=OURS * 2) == sorted(TUNED)
    assert failures(CACHECTL_VALIDATE="pending") == []
    assert failures(CACHECTL_VALIDATE="all") == sorted(TUNED)


def test_the_record_of_a_tuning_that_is_never_stored_stays_put(empty):
    def winner(**options):
        unstored = {"TRITON_CACHE_AUTOTUNING": "0"}
        return workloads.run(empty, "clear", mode="validate,record", env=unstored, **options).winners["clear"]

    assert [winner(fastest=64), winner(fastest=256, gap=0.02), winner(fastest=256)] == [64, 64, 256]


def test_a_policy_that_rules_the_fastest_out_is_respected(empty):
    code = """
        import kernels_flaggems, stub_gpu, triton, triton.language as tl
        from flag_gems.utils import libtuner
        from flag_gems.utils.libentry import LibTuner

        @LibTuner.register_policy("smallest")
        def smallest(bench, configs, args, kwargs):
            return configs[0], {config: bench(config) for config in configs[:2]}

        @libtuner(stub_gpu.configs(), key=["n"], policy="smallest")
        @triton.jit
        def picky(src, dst, n, BLOCK: tl.constexpr):
            tl.store(dst, 1.0)

        print(json.dumps([stub_gpu.launch(picky, 8, None), meter.compiled.total()]))
    """
    assert printed(script(empty, code, PRELUDE, mode="validate")) == [64, 2]


def test_a_stored_winner_is_timed_though_the_policy_passes_it_over(empty):
    code = """
        import kernels_flaggems, stub_gpu, triton, triton.language as tl
        from flag_gems.utils import libtuner
        from flag_gems.utils.libentry import LibTuner

        @LibTuner.register_policy("sample")
        def sample(bench, configs, args, kwargs):
            tried = configs[os.environ["CACHECTL_MODE"] == "track"]
            return tried, {tried: bench(tried)}

        @libtuner(stub_gpu.configs(), key=["n"], policy="sample")
        @triton.jit
        def sampled(src, dst, n, BLOCK: tl.constexpr):
            tl.store(dst, 1.0)

        print(json.dumps(stub_gpu.launch(sampled, 8, None)))
    """
    assert [printed(script(empty, code, PRELUDE, mode=mode)) for mode in ("track", "validate")] == [128, 128]
    assert report(empty)["validated"] == 1


@pytest.mark.parametrize("failing", [None, 2, 4], ids=["none", "in the sweep", "all of the race"])
def test_timed_launches_leave_nothing_in_the_programs_arguments(empty, failing):
    code = """
        import stub_gpu, triton, triton.language as tl
        total = [0]

        def before_launch(arguments, reset_only=False):
            total[0] = 0 if reset_only else 1

        def slowdown(block, stock=meter.slowdown):
            factor = stock(block)
            if meter.timed.total() >= float(os.environ.get("FAILING", "inf")):
                raise MemoryError
            return factor

        meter.slowdown = slowdown

        @triton.autotune(stub_gpu.configs(), key=["n"], pre_hook=before_launch)
        @triton.jit
        def add_up(src, dst, n, BLOCK: tl.constexpr):
            tl.store(dst, 1.0)

        print(json.dumps([stub_gpu.launch(add_up, 8, None), total[0]]))
    """
    script(empty, code, TRITON_PRELUDE, mode="track")
    done = script(empty, code, TRITON_PRELUDE, mode="validate", env={"FAILING": failing})
    entry = tunings(empty)["add_up"]
    assert printed(done) == [128, 0] and (block(entry), entry.latency_ms) == (128, 1.0)
    assert entry.fact("validated") is (None if failing else True)
    assert ["could not be validated" in line for line in said(done)] == [True] * bool(failing)


def test_a_job_that_starts_during_the_timing_is_noticed(warm):
    code = """
        def slowdown(block):
            os.environ["STUB_LOAD"] = "0 %, 30000 MiB"
            return 1

        meter.slowdown = slowdown
        steps("scale")
    """
    script(warm, code, TRITON_PRELUDE, mode="validate")
    assert trust(warm) == (True, False)
    assert "1 on a busy or unknown GPU" in " ".join(cachectl("report", "--root", warm).out.split())

"""A tuning compiles its candidates in parallel, and the job cannot tell but by the time."""

import subprocess
import sys
import textwrap
from itertools import accumulate

import pytest

from cachectl.hooks.adapters.triton.timers import QuickTimer
from tests import workloads
from tests.hooks.support import PRELUDE, TRITON_PRELUDE, printed, report, said, script, wait_until

pytestmark = pytest.mark.frameworks

# The job has four cores, whatever this machine has. `around_ptxas` is a context manager for a compile's last step.
JOB = """
    import contextlib, threading, time, warnings, shortcuts, stub_gpu, triton, triton.language as tl
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.language.extra import libdevice
    shortcuts.reuse_triton_key()
    os.sched_getaffinity = lambda pid: set(range(int(os.environ.get("CORES", 4))))
    from cachectl.util import parallel
    parallel.usable_cores = lambda: len(os.sched_getaffinity(0))

    around_ptxas, make_cubin = contextlib.nullcontext, CUDABackend.make_cubin
    def watched_cubin(backend, source, metadata, *args):
        with around_ptxas(metadata["num_warps"]):
            return make_cubin(backend, source, metadata, *args)
    CUDABackend.make_cubin = watched_cubin
    is_main = lambda: threading.current_thread() is threading.main_thread()

    def tuned(function, configs=None, **options):
        configs = configs or [triton.Config({"BLOCK": 128}, num_warps=warps) for warps in (1, 2, 4)]
        return triton.autotune(configs, key=["n"], **options)(function)

    @triton.jit
    def waves(src, dst, n, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK != 32)
        total = tl.zeros([BLOCK], tl.float32)
        for step in range(n):
            total += libdevice.sin(tl.load(src + step * BLOCK + tl.arange(0, BLOCK)))
        tl.store(dst + tl.arange(0, BLOCK), libdevice.lgamma(total.to(tl.float64)))
"""
MEETING = """
    meeting, met = threading.Barrier(3, timeout=60), []
    @contextlib.contextmanager
    def around_ptxas(warps):
        met.append(meeting.wait())
        yield
"""


def job(root, code, mode="track", prelude=TRITON_PRELUDE, **env):
    done = script(root, JOB + textwrap.indent(textwrap.dedent(code), "    "), prelude, mode, env)
    assert not said(done)
    return printed(done)


@pytest.mark.parametrize("mode", ["track", "record", "warmup", "validate"])
def test_tritons_candidates_compile_at_once(empty, mode):
    assert job(empty, MEETING + '    steps("scale", "clear"); print(len(met))', mode) == 6


def test_flaggems_candidates_compile_at_once(empty):
    assert job(empty, MEETING + '    steps("gems_square"); print(len(met))', prelude=PRELUDE) == 3
    assert workloads.run(empty, "gems_square", mode="track").idle


@pytest.mark.parametrize("limit", [{"CACHECTL_MAX_WORKERS": 1}, {"CORES": 1}])
def test_with_one_worker_or_one_core_the_tuner_compiles_by_itself(empty, limit):
    code = """
        on_main = []
        around_ptxas = lambda warps: on_main.append(is_main()) or contextlib.nullcontext()
        steps("scale")
        print(json.dumps(on_main))
    """
    assert job(empty, code, **limit) == [True] * 3


def test_the_code_is_the_same_as_without_the_hooks_though_the_front_end_runs_once(tmp_path):
    code = """
        traced = []
        meter.before_compile = traced.append
        stub_gpu.launch(tuned(waves), 8, None)
        print(len(traced))
    """

    def stages(root):
        files = (file for file in root.glob("triton/*/waves.*") if file.suffix not in (".cubin", ".json"))
        return {file.relative_to(root): file.read_text() for file in files}

    assert (job(tmp_path / "plain", code, None), job(tmp_path / "hooked", code)) == (3, 1)
    assert stages(tmp_path / "hooked") == stages(tmp_path / "plain") and len(stages(tmp_path / "plain")) == 15


def test_each_candidate_gets_the_program_that_the_jobs_state_gives_it(tmp_path):
    code = """
        import re
        from triton.language.extra.cuda import num_warps
        state = threading.local()
        settings = types.ModuleType("settings")
        settings.hidden = type("Hidden", (), {"factor": property(lambda self: state.factor)})()
        state.factor = 5.0

        @triton.jit
        def from_state(src, dst, n, BLOCK: tl.constexpr):
            tl.store(dst, settings.hidden.factor)

        @triton.jit
        def from_warps(src, dst, n, BLOCK: tl.constexpr):
            tl.store(dst, num_warps() * 1.0)

        def constants(function, **options):
            function.device_caches.clear()
            configs = [triton.Config({"BLOCK": 128}, num_warps=warps, **options) for warps in (1, 2, 4)]
            stub_gpu.launch(tuned(function, configs), 8, None)
            kernels = sorted(function.device_caches[0][0].values(), key=lambda kernel: kernel.metadata.num_warps)
            return [float(re.search(r"constant (\\S+) : f32", kernel.asm["ttir"])[1]) for kernel in kernels]

        found = [constants(from_state), constants(from_warps)]
        set_factor = lambda named: setattr(state, "factor", 10.0 * named["num_warps"])
        print(json.dumps([*found, constants(from_state, pre_hook=set_factor, num_stages=2)]))
    """
    assert (
        job(tmp_path / "hooked", code)
        == job(tmp_path / "plain", code, None)
        == [[5] * 3, [1, 2, 4], [10, 20, 40]]
    )


def test_the_job_sees_the_same_callbacks_errors_and_warning_filters(tmp_path):
    code = """
        seen, compiled, filters = [], [], list(warnings.filters)
        def note(name):
            return lambda *args, **named: seen.append([name, is_main(), type(named.get("exception")).__name__])
        triton.knobs.runtime.jit_cache_hook = note("cache hook")
        triton.knobs.runtime.jit_post_compile_hook = note("compiled")
        triton.knobs.compilation.listener = lambda src, cache_hit, **more: compiled.append(cache_hit)
        def prune(configs, named, **more):
            note("prune")()
            return configs
        configs = [triton.Config({"BLOCK": block}) for block in (64, 32, 128)]
        hooks = {"pre_hook": note("before"), "post_hook": note("after")}
        stub_gpu.launch(tuned(waves, configs, prune_configs_by={"early_config_prune": prune}, **hooks), 8, None)
        found = [list(seen), list(compiled), warnings.filters == filters]
        try:
            stub_gpu.launch(tuned(waves, [triton.Config({"BLOCK": block}) for block in (256, 100)]), 8, None)
        except Exception as error:
            print(json.dumps([*found, type(error).__name__, str(error)]))
    """
    plain = job(tmp_path / "plain", code, None)
    assert job(tmp_path / "hooked", code) == plain
    assert ["after", True, "CompileTimeAssertionFailure"] in plain[0] and plain[1:4] == [
        [False, False],
        True,
        "CompilationError",
    ]


@pytest.mark.parametrize(
    "fault",
    [
        "around_ptxas = lambda warps: contextlib.nullcontext() if is_main() else os.fork(1)",
        "threading.Thread.start = lambda self: (_ for _ in ()).throw(RuntimeError('no more threads'))",
    ],
    ids=["a compile fails beside others", "no thread starts"],
)
def test_a_failure_falls_back_to_the_tuners_own_way(empty, fault):
    code = f"""
        {fault}
        print(json.dumps([steps("scale"), meter.timed["scale"], meter.compiled["scale"]]))
    """
    assert job(empty, code) == [[128], 3, 3]
    assert workloads.run(empty, "scale").idle


def test_an_interrupted_job_does_not_wait_for_the_compiles(empty):
    code = """
        import signal
        released = threading.Event()
        def interrupt(*args):
            raise TimeoutError("the job's own")
        signal.signal(signal.SIGALRM, interrupt)
        def around_ptxas(warps):
            if not is_main():
                warps == 4 and signal.pthread_kill(threading.main_thread().ident, signal.SIGALRM)
                assert released.wait(60)
            return contextlib.nullcontext()
        try:
            steps("scale")
        except TimeoutError:
            released.set()
            print(json.dumps([released.is_set(), steps("scale"), meter.compiled["scale"]]))
    """
    assert job(empty, code) == [True, [128], 3]


def test_eight_cold_ranks_run_no_more_compiles_than_there_are_cores(empty):
    code = """
        def note(step):
            with open("compiles", "a") as file:
                file.write(f"{step}\\n")
        meter.before_compile = lambda block: note(1)
        triton.knobs.compilation.listener = lambda cache_hit, **more: cache_hit or note(-1)
        around_ptxas = lambda warps: time.sleep(0.2) or contextlib.nullcontext()
        meter.pause(".", "ready")
        blocks = [64 << at for at in range(4)]
        @triton.jit
        def shift(src, dst, n, RANK: tl.constexpr, BLOCK: tl.constexpr):
            tl.store(dst + tl.arange(0, BLOCK), RANK)
        kernel = triton.autotune([triton.Config({"BLOCK": block}) for block in blocks], key=["RANK"])(shift)
        stub_gpu.launch(kernel, 8, None, RANK=int(sys.argv[1]))
    """
    directory = workloads.scratch(empty)
    (directory / "rank.py").write_text(TRITON_PRELUDE + textwrap.dedent(JOB) + textwrap.dedent(code))
    variables = workloads.environment(empty, "track", {"CORES": 3, "CACHECTL_RUN": "ranks"})
    commands = ([sys.executable, "rank.py", str(rank)] for rank in range(8))
    ranks = [subprocess.Popen(command, cwd=directory, env=variables) for command in commands]
    wait_until(lambda: len(list(directory.glob("ready-*"))) == 8, *ranks)
    (directory / "go").touch()
    assert [rank.wait(300) for rank in ranks] == [0] * 8
    steps = list(map(int, (directory / "compiles").read_text().split()))
    assert (len(steps), max(accumulate(steps))) == (2 * 8 * 4, 3)
    assert report(empty, "ranks")["tunes"] == 8


def milliseconds_spent(latencies, **budget):
    """For each candidate in turn, on a timer that takes as long as it is told to."""
    timer, spent = QuickTimer(), []

    def do_bench(latency, quantiles, warmup=25, rep=100):
        spent[-1] += warmup + rep
        return [latency, 0.99 * latency, 1.01 * latency]

    for latency in latencies:
        spent.append(0)
        assert timer(do_bench, latency, quantiles=(0.5, 0.2, 0.8), **budget)[0] == latency
    return spent


def test_a_candidate_that_is_far_behind_gets_few_launches():
    assert milliseconds_spent([0.1, 0.5, 0.11, 0.05, 0.1]) == pytest.approx([12, 2, 12.5, 9.5, 2])
    assert milliseconds_spent([50], warmup=25, rep=100) == [127]


def test_a_budget_that_the_program_names_is_kept():
    assert milliseconds_spent([0.1, 0.5], warmup=5, rep=500) == [505, 505]
    assert milliseconds_spent([0.1, 0.5], warmup=5, rep=5) == [12, 2]  # but for one that is far behind

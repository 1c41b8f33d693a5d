"""A job imports only what it uses, and importing the rest at the first miss does it no harm."""

import pytest

from cachectl.formats import FRAMEWORKS
from tests.core.test_architecture import PACKAGE, paths_in, section
from tests.hooks.support import TRITON_PRELUDE, printed, report, said, script

# Printed by the first exit handler, which runs last, so that the hooks' own handlers count too.
SITE = "import atexit, json, sys; atexit.register(lambda: print(json.dumps(sorted(sys.modules))))"
ONLY_FOR_MISSES = ("hooks.serve.misses", "hooks.replay", "hooks.timing", "store.live", "store.plan", "bundle")
# The main thread's first miss stops in the middle of an import, and calls `meanwhile` there.
PAUSED_IMPORT = """
    class Pause:
        def find_spec(self, name, *rest):
            if name == "cachectl.hooks.serve.locking":
                sys.meta_path.remove(self)
                meanwhile()

    sys.meta_path.insert(0, Pause())
"""


@pytest.mark.parametrize(("kernel", "most"), [("fill", 90), ("scale", 101)])
def test_a_triton_hit_loads_few_modules_and_no_other_frameworks_code(warm, tmp_path, kernel, most):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(SITE)
    done = script(warm, f"steps({kernel!r})", TRITON_PRELUDE, "track", {"PYTHONPATH": tmp_path / "site"})
    assert report(warm)["hits"] and not report(warm)["misses"] and not said(done)

    ours = [name.removeprefix("cachectl.") for name in printed(done) if name.partition(".")[0] == "cachectl"]
    assert "formats.triton.format" in ours and len(ours) <= most, ours
    others = [family for family in FRAMEWORKS if family != "triton"]
    their_code = [code for family in others for code in (f"formats.{family}.", f"hooks.adapters.{family}")]
    assert [name for name in ours if name.startswith((*their_code, *ONLY_FOR_MISSES))] == []


def test_starting_the_hooks_imports_none_of_pythons_slow_modules(empty):
    code = "import sys; print(*sys.modules)"
    plain, hooked = (set(script(empty, code, mode=mode).stdout.split()) for mode in (None, "track"))
    assert "cachectl.hooks" in hooked
    assert not (hooked - plain) & {"typing", "collections", "functools", "contextlib", "enum", "re", "json"}


def test_a_miss_runs_tritons_front_end_once(empty):
    code = """
        calls = []
        meter.before_compile = calls.append
        steps("fill")
        print(len(calls))
    """
    assert printed(script(empty, code, TRITON_PRELUDE, "track")) == 1
    assert report(empty)["compiles"]


def test_the_first_miss_may_come_in_an_exit_handler(empty):
    code = """
        import atexit, kernels_triton
        atexit.register(steps, "scale", "fill")
    """
    done = script(empty, code, TRITON_PRELUDE, "track")
    assert "Traceback" not in done.stderr and not said(done)  # Triton 3.9 prints warnings of its own
    assert report(empty)["tunes"] == 1 and not report(empty)["unwatched"]


def test_a_child_that_is_forked_during_the_first_miss_finds_no_import_unfinished(empty):
    code = """
    import signal, threading, time
    is_importing = threading.Event()
    meanwhile = lambda: (is_importing.set(), time.sleep(0.5))
    (thread := threading.Thread(target=steps, args=["fill"])).start()
    is_importing.wait()
    if not (child := os.fork()):
        signal.alarm(60)
        import cachectl.hooks.serve.misses
        os._exit(0)
    thread.join()
    print(os.waitpid(child, 0)[1])
    """
    assert printed(script(empty, PAUSED_IMPORT + code, TRITON_PRELUDE, "track")) == 0


def test_a_signal_during_the_first_miss_reaches_the_job_and_the_hooks_go_on(empty):
    code = """
    import signal
    def time_out(*args):
        raise OSError("the job's own")
    signal.signal(signal.SIGUSR1, time_out)
    meanwhile = lambda: signal.raise_signal(signal.SIGUSR1)
    try:
        steps("fill")
    except OSError as error:
        print(json.dumps(str(error)))
    steps("fill")
    """
    done = script(empty, PAUSED_IMPORT + code, TRITON_PRELUDE, "track")
    assert printed(done) == "the job's own" and not said(done)
    assert "fill" in {miss["name"] for miss in report(empty)["misses"]}


def test_a_miss_runs_the_files_that_the_architecture_page_names(empty):
    code = """
        ran = set()
        sys.setprofile(lambda frame, event, _: frame.f_code.co_name == "<module>" or ran.add(frame.f_code.co_filename))
        import cachectl.hooks
        cachectl.hooks.install("track")
        steps("fill")
        sys.setprofile(None)
        print(json.dumps(list(ran)))
    """
    ran = printed(script(empty, code, TRITON_PRELUDE))
    named = paths_in(section("One hooked request").partition("A tuning")[0])
    assert len(named) > 5 and [path for path in named if str(PACKAGE / path) not in ran] == []

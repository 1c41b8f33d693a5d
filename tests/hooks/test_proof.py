"""A Triton job runs what its source says, however the entry came into its cache."""

import json
import shutil
import subprocess
import sys
import textwrap
import time

import pytest

from cachectl import Selector, Store
from tests import workloads
from tests.hooks.support import TRITON_PRELUDE, printed, read_only_copy, report, said, script
from tests.support import cachectl

pytestmark = pytest.mark.frameworks

KERNELS = Selector(kind=["triton-kernel"])
# No file changes with the factor, and neither does Triton's key. `traced` counts the runs of the front end.
JOB = """
    import re, shortcuts, stub_gpu, triton, triton.language as tl
    shortcuts.reuse_triton_key()
    settings = types.ModuleType("settings")
    settings.FACTOR = float(os.environ["FACTOR"])
    settings.hidden = type("Hidden", (), {"factor": property(lambda self: settings.FACTOR)})()
    traced, make_ir = [], triton.compiler.ASTSource.make_ir
    triton.compiler.ASTSource.make_ir = lambda *args: traced.append(1) or make_ir(*args)

    @triton.jit
    def closed(p):
        tl.store(p, tl.load(p) * settings.FACTOR)

    @triton.jit
    def behind_a_property(p):
        tl.store(p, tl.load(p) * settings.hidden.factor)

    @triton.jit
    def on_itself(p):
        tl.store(p, tl.load(p) * closed.kept_factor)

    closed.kept_factor = settings.FACTOR

    def factor_of(kernel, **options):
        return float(re.search(r"constant (\\S+)", kernel[(1,)](stub_gpu.Tensor(), **options).asm["ttir"])[1])

    def finish(*results):
        print(json.dumps({"results": results, "compiled": sum(meter.compiled.values()), "traced": len(traced)}))
"""


def job(root, factor, kernel="closed", mode="track", code=None, **env):
    body = JOB + (code or f"    finish(factor_of({kernel}))")
    done = script(root, body, TRITON_PRELUDE, mode=mode, env={"FACTOR": factor, **env})
    assert [line for line in said(done) if "pushed" not in line and "new remote" not in line] == []
    return printed(done)


def did(factor, compiled, traced):
    return {"results": [factor], "compiled": compiled, "traced": traced}


def team(tmp_path):
    return {"CACHECTL_REMOTE": tmp_path / "remote", "CACHECTL_PUSH": 1}


def test_a_recorded_proof_stands_only_where_nothing_else_can_reach_the_kernel(empty):
    assert [job(empty, 2), job(empty, 2)] == [did(2, 1, 1), did(2, 0, 0)]
    for kernel in ("behind_a_property", "on_itself"):
        assert [job(empty, 2, kernel), job(empty, 2, kernel)] == [did(2, 1, 1), did(2, 0, 1)]
        assert job(empty, 30, kernel)["results"] == [30]


def test_no_proof_stands_once_the_program_has_patched_tritons_language(empty):
    code = """
    @triton.jit
    def scaled(x):
        return x * settings.FACTOR

    @triton.jit
    def by_method(p):
        tl.store(p, tl.load(p).scaled())

    tl.tensor.scaled = scaled
    finish(factor_of(by_method))
    """
    assert [job(empty, factor, code=code)["results"] for factor in (2, 30)] == [[2], [30]]


def test_tunings_that_differ_only_for_large_blocks_both_stay(empty):
    code = """
    @triton.autotune(stub_gpu.configs()[:2], key=["n"])
    @triton.jit
    def partly(src, dst, n, BLOCK: tl.constexpr):
        if BLOCK > 64:
            tl.store(dst, settings.FACTOR)

    stub_gpu.launch(partly, 4096, None)
    finish(sum(meter.timed.values()))
    """
    assert [job(empty, factor, code=code)["results"] for factor in (2, 30, 2, 30)] == [[2], [2], [0], [0]]


def test_another_branchs_run_does_not_undo_an_invalidate(empty, tmp_path):
    job(empty, 2, **team(tmp_path))
    Store(empty).invalidate("closed")
    assert [job(empty, factor, **team(tmp_path))["compiled"] for factor in (30, 2)] == [1, 1]


def test_one_of_several_programs_waits_for_the_hooks_also_when_it_travels_alone(empty, tmp_path):
    job(empty, 30), job(empty, 2)
    Store(empty).push(tmp_path / "remote", Selector(used_by="last"))
    Store(tmp_path / "new").pull(tmp_path / "remote")
    assert job(tmp_path / "new", 30, mode=None) == did(30, 1, 1)
    assert job(tmp_path / "new", 2)["compiled"] == 0


def test_a_remote_whose_listing_names_no_programs_gives_them_all(empty, tmp_path, monkeypatch):
    job(tmp_path / "earlier", 2, mode=None)
    with monkeypatch.context() as patch:
        patch.setattr("cachectl.remote.remote.program_facts", lambda *pair: {})
        Store(tmp_path / "earlier").push(tmp_path / "remote")
    assert job(tmp_path / "same", 2, CACHECTL_STRICT=1, **team(tmp_path))["results"] == [2]
    job(tmp_path / "branch", 30, **team(tmp_path))
    assert len(Store(empty).pull(tmp_path / "remote", KERNELS).add) == 2
    assert [job(empty, factor)["compiled"] for factor in (2, 30)] == [0, 0]


def test_no_proof_travels(empty, tmp_path):
    job(empty, 2)
    Store(empty).export(tmp_path / "all.parquet")
    Store(tmp_path / "new").seed(tmp_path / "all.parquet")
    assert [job(tmp_path / "new", 2), job(tmp_path / "new", 2)] == [did(2, 0, 1), did(2, 0, 0)]


def test_two_branches_share_a_root_and_a_remote(empty, tmp_path):
    runs = [job(empty, factor, **team(tmp_path)) for factor in (2, 30, 2, 30)]
    assert [(run["results"], run["compiled"]) for run in runs] == [([2], 1), ([30], 1), ([2], 0), ([30], 0)]
    assert len(Store(empty).ls(KERNELS)) == len(Store().ls(KERNELS, state=tmp_path / "remote")) == 2
    assert Store(empty).push(tmp_path / "remote").is_empty

    Store().prune_remote(url=tmp_path / "remote", grace=0)
    for factor in (30, 2):
        new = tmp_path / f"new-{factor}"
        assert job(new, factor, CACHECTL_STRICT=1, **team(tmp_path))["results"] == [factor]
        assert len(Store(new).ls(KERNELS)) == 1  # the other branch's was not installed
    assert job(empty, 2, mode=None) == did(2, 1, 1)  # it finds neither
    cachectl("verify", "--root", empty)


def test_a_stale_entry_from_before_the_hooks_is_run_by_nobody(empty, tmp_path):
    job(empty, 2, mode=None)
    Store(empty).push(tmp_path / "remote")
    assert job(tmp_path / "right", 30, **team(tmp_path)) == did(30, 1, 1)
    (miss,) = (miss for miss in report(tmp_path / "right")["misses"] if miss["kind"] == "triton-kernel")
    assert miss["reason"] == "source changed"
    assert job(tmp_path / "next", 30, CACHECTL_STRICT=1, **team(tmp_path))["results"] == [30]

    for command in ("seed", "pull", "import"):
        root = tmp_path / command
        assert "only jobs under the hooks" in cachectl(command, tmp_path / "remote", "--root", root).err
        assert [job(root, factor)["compiled"] for factor in (30, 2)] == [0, 0]
        assert job(root, 30, mode=None) == did(30, 1, 1)


def test_a_second_program_that_is_imported_takes_the_first_out_of_reach_too(empty, tmp_path):
    for factor in (2, 30):
        job(tmp_path / str(factor), factor, mode=None)
        Store(empty).import_(tmp_path / str(factor))
    assert Store(empty).import_(tmp_path / "2").is_empty
    assert [job(empty, factor)["compiled"] for factor in (2, 30)] == [0, 0]
    Store(empty).undo()
    assert job(empty, 2, mode=None) == did(2, 0, 0)
    Store(empty).import_(tmp_path / "30", on_conflict="replace")
    assert job(empty, 30, mode=None) == did(30, 0, 0)


def test_a_fresh_directory_gets_no_old_code_from_the_root(empty, tmp_path):
    job(empty, 2, mode=None)
    for number, (factor, compiled) in enumerate([(30, 1), (2, 0)]):
        code = (
            f"    os.environ['TRITON_CACHE_DIR'] = {str(tmp_path / str(number))!r}; finish(factor_of(closed))"
        )
        run = job(empty, factor, code=code)
        assert (run["results"], run["compiled"]) == ([factor], compiled)


def test_a_copied_cache_is_not_served_from_the_originals_files(empty, tmp_path):
    job(empty, 2, mode=None)
    shutil.copytree(empty, tmp_path / "copy")
    shutil.rmtree(empty / "triton")
    job(empty, 30, mode=None)
    assert job(tmp_path / "copy", 2) == did(2, 0, 1)


@pytest.mark.parametrize("change", ["no source", "a subdirectory"])
def test_what_cannot_be_proved_is_a_miss_once(empty, change):
    job(empty, 2, mode=None)
    (group,) = empty.glob("triton/*/__grp__*")
    if change == "no source":
        paths = json.loads(group.read_text())["child_paths"]
        (group.parent / "closed.source").unlink()
        group.write_text(
            json.dumps({"child_paths": {n: p for n, p in paths.items() if n != "closed.source"}})
        )
    else:
        (group.parent / "notes").mkdir()
        (group.parent / "notes" / "todo").touch()
    assert job(empty, 30)["results"] == [30]
    assert [miss["reason"] for miss in report(empty)["misses"]] == ["unproved"]
    assert job(empty, 30) == did(30, 0, 0)


def test_a_read_only_root_serves_each_program_and_no_other(empty):
    job(empty, 2), job(empty, 30)
    with read_only_copy(empty) as (root, prefix):
        path = workloads.scratch(root) / "script.py"
        path.write_text(TRITON_PRELUDE + textwrap.dedent(JOB + "    finish(factor_of(closed))"))
        for factor, compiled in [(2, 0), (30, 0), (7, 1)]:
            env = workloads.environment(root, "track", {"FACTOR": factor})
            done = subprocess.run([*prefix, sys.executable, path], env=env, capture_output=True, text=True)
            assert (printed(done)["results"], printed(done)["compiled"]) == ([factor], compiled)


def test_ranks_with_a_constant_each_get_their_own_and_push_them_all(empty, tmp_path):
    code = """
    results = os.pipe()
    for rank in range(6):
        if not os.fork():
            settings.FACTOR = rank % 3 + 2.0
            os.write(results[1], b"%d" % (factor_of(closed) == settings.FACTOR))
            os._exit(0)
    for rank in range(6):
        os.wait()
    finish(os.read(results[0], 6).decode())
    """
    assert job(empty, 0, code=code, **team(tmp_path))["results"] == ["111111"]
    assert len(Store(empty).ls(Selector(kind=["triton-kernel"], used_by="last"))) == 3
    assert job(tmp_path / "new", 0, code=code, CACHECTL_STRICT=1, **team(tmp_path))["results"] == ["111111"]


def dumped_with_factor_99(tmp_path):
    dump = tmp_path / "dump"
    job(tmp_path / "dumping", 3, mode=None, TRITON_KERNEL_DUMP=1, TRITON_DUMP_DIR=dump)
    (wanted,) = dump.rglob("*.ttir")
    for file in wanted.parent.iterdir():
        if file != wanted:
            file.unlink()
    wanted.write_text(wanted.read_text().replace("3.000000e+00", "9.900000e+01"))
    return dump, wanted


def test_an_overridden_kernel_is_never_stored(empty, tmp_path):
    override = {"TRITON_KERNEL_OVERRIDE": 1, "TRITON_OVERRIDE_DIR": dumped_with_factor_99(tmp_path)[0]}
    assert job(empty, 3, **override, **team(tmp_path))["results"] == [99]
    assert Store(empty).ls(KERNELS) == []
    assert job(tmp_path / "colleague", 3, **team(tmp_path))["results"] == [3]
    assert job(tmp_path / "colleague", 3, **override)["results"] == [99]  # as from an empty cache
    assert job(tmp_path / "colleague", 3) == did(3, 0, 0)


def test_the_text_of_an_ir_override_counts(empty, tmp_path):
    file = dumped_with_factor_99(tmp_path)[1]
    code = f"    finish(factor_of(closed, ir_override={str(file)!r}))"
    assert job(empty, 3, code=code, **team(tmp_path))["results"] == [99]
    assert job(tmp_path / "same", 3, code=code, CACHECTL_STRICT=1, **team(tmp_path))["results"] == [99]
    file.write_text(file.read_text().replace("9.900000e+01", "7.000000e+00"))
    for root in (empty, tmp_path / "other"):
        assert job(root, 3, code=code, **team(tmp_path))["results"] == [7]


@pytest.mark.parametrize("offset", [600, 365 * 86400, -600])
def test_no_clock_brings_back_what_was_removed_or_blocks_a_rebuild(empty, tmp_path, offset, monkeypatch):
    skewed = (
        f"    import time; now = time.time; time.time = lambda: now() + {offset}; finish(factor_of(closed))"
    )
    job(tmp_path / "builder", 2, code=skewed, **team(tmp_path))
    assert job(empty, 2, **team(tmp_path))["compiled"] == 0
    Store(empty).invalidate("closed")
    assert job(empty, 2, CACHECTL_REMOTE=tmp_path / "remote")["compiled"] == 1

    with monkeypatch.context() as patch:
        now = time.time
        patch.setattr("cachectl.remote.remote.time", type("Clock", (), {"time": lambda: now() + offset}))
        Store().invalidate_remote("closed", tmp_path / "remote")
    for root in (tmp_path / "builder", empty):  # the withdrawn build, and one that was never sent
        assert Store(root).push(tmp_path / "remote", KERNELS).reasons == {"withdrawn from the remote": 1}
    assert job(tmp_path / "rebuilder", 2, **team(tmp_path))["compiled"] == 1
    assert job(tmp_path / "new", 2, **team(tmp_path))["compiled"] == 0

"""An edit that leaves the program as it was costs no tuning, and another key for the same program no compile."""

import shutil
from importlib.metadata import version

import pytest

from cachectl import Selector, Store
from tests import workloads
from tests.hooks.support import (
    TRITON_PRELUDE,
    edited_workloads,
    printed,
    read_only_copy,
    reasons,
    report,
    said,
    script,
)
from tests.support import COMMAND, cachectl

pytestmark = pytest.mark.frameworks

ABOVE = ("import stub_gpu\n", "import stub_gpu\n# a comment\n")
STRICT = [*COMMAND, "run", "--strict", "--"]
# The key holds the address of `wide`, which the allocations before it move.
UNSTABLE = """
    import shortcuts, stub_gpu, triton, triton.language as tl
    shortcuts.reuse_triton_key()
    others = [lambda: None for _ in range(int(os.environ["SHIFT"]))]

    @tl.constexpr
    def wide(kind):
        return tl.float32

    @triton.autotune(stub_gpu.configs(), key=["n"])
    @triton.jit
    def widen(src, dst, n, BLOCK: tl.constexpr):
        kind: tl.constexpr = wide(src.type.element_ty)
        tl.store(dst + tl.arange(0, BLOCK), tl.load(src + tl.arange(0, BLOCK)).to(kind))

    stub_gpu.launch(widen, 8, None)
    print(json.dumps([sum(meter.compiled.values()), sum(meter.timed.values()), widen.fn.cache_key]))
"""


def edited(tmp_path, old, new, family="triton"):
    shutil.rmtree(tmp_path / "edited", ignore_errors=True)
    return {"directory": edited_workloads(tmp_path, f"kernels_{family}.py", old, new), "mode": "track"}


def work(result):
    assert not said(result)
    return sum(result.compiled.values()), sum(result.timed.values())


@pytest.mark.parametrize(
    ("family", "kernel"), [("triton", "scale"), ("triton", "clear"), ("flaggems", "gems_copy")]
)
def test_a_comment_above_a_kernel_costs_one_compile_and_no_timing(empty, tmp_path, family, kernel):
    workloads.run(empty, kernel, mode="track", fastest=256)
    commented = edited(tmp_path, *ABOVE, family)
    result = workloads.run(empty, kernel, **commented)
    assert (work(result), result.winners) == ((1, 0), {kernel: 256})
    assert reasons(empty) == {("triton-kernel", kernel): {"source changed"}}
    assert workloads.run(empty, kernel, prefix=STRICT, **commented).idle
    if kernel != "clear":
        assert workloads.run(empty, kernel, directory=commented["directory"]).idle  # without the hooks
    cachectl("verify", "--root", empty)


def test_the_new_binary_has_the_new_lines(warm, tmp_path):
    def first_line(run):
        (entry,) = Store(warm).ls(Selector(["fill"], kind=["triton-kernel"], used_by=run))
        with open(f"{entry.path}/fill.source") as file:
            return int(file.read().partition('kernels_triton.py":')[2].partition(":")[0])

    workloads.run(warm, "fill", **edited(tmp_path, *ABOVE))
    assert first_line("last") == first_line("last~1") + 1


def test_a_comment_that_moves_no_line_costs_nothing(warm, tmp_path):
    commented = edited(tmp_path, "mask=at < n)\n", "mask=at < n)  # a remark\n")
    assert workloads.run(warm, "triton", prefix=STRICT, **commented).idle
    assert workloads.run(warm, "triton", directory=commented["directory"]).idle  # without the hooks
    cachectl("verify", "--root", warm)


def test_a_comment_inside_a_tilelang_kernel_costs_nothing(empty, tmp_path):
    workloads.run(empty, "double", mode="track", fastest=256)
    commented = edited(tmp_path, "block, 2.0, 0.0)", "block, 2.0, 0.0)  # a remark", "tilelang")
    result = workloads.run(empty, "double", **commented)
    assert (work(result), result.winners) == ((0, 0), {"double": 256})
    assert workloads.run(empty, "double", directory=commented["directory"]).idle
    cachectl("verify", "--root", empty)


def test_an_edit_that_changes_only_a_loser_is_tuned_again(warm, tmp_path):
    assert (
        work(workloads.run(warm, "scale", **edited(tmp_path, "* 3.0", "* (3.0 if BLOCK != 64 else 4.0)")))[1]
        == 3
    )


def test_another_compiler_or_gpu_model_is_tuned_again(warm, tmp_path):
    commented = edited(tmp_path, *ABOVE)
    assert work(workloads.run(warm, "scale", env={"DISABLE_LLVM_OPT": "1"}, **commented)) == (3, 3)
    assert work(workloads.run(warm, "scale", gpu_name="Other GPU", **commented)) == (3, 3)


@pytest.mark.parametrize("is_compacted", [False, True])
def test_a_remote_serves_the_tuning_from_before_the_comment(warm, tmp_path, is_compacted):
    Store(warm).push(tmp_path / "remote")
    if is_compacted:
        cachectl("prune", "--in", tmp_path / "remote", "--compact", "--grace", "0s", "-y")
    team = {"CACHECTL_REMOTE": tmp_path / "remote", "CACHECTL_PUSH": 1}
    commented = edited(tmp_path, *ABOVE)
    result = workloads.run(tmp_path / "new", "scale", env=team, **commented)
    assert (result.compiled, result.timed) == ({"scale": 1}, {})
    assert workloads.run(tmp_path / "newer", "scale", env=team, prefix=STRICT, **commented).idle


def test_what_was_invalidated_does_not_come_back_from_before_the_comment(warm, tmp_path):
    commented = edited(tmp_path, *ABOVE)
    workloads.run(warm, "scale", **commented)
    Store(warm).push(tmp_path / "remote")
    (tuning,) = Store(warm).ls(Selector(kind=["triton-autotune"], used_by="last"))
    for where in (["--root", warm], ["--in", tmp_path / "remote"]):
        cachectl("invalidate", tuning.id, *where, "-y")
    assert workloads.run(warm, "scale", **commented).timed == {"scale": 3}
    team = {"CACHECTL_REMOTE": tmp_path / "remote"}
    assert workloads.run(tmp_path / "new", "scale", env=team, **commented).timed == {"scale": 3}


def test_a_damaged_equivalent_is_not_used(warm, tmp_path):
    (entry,) = Store(warm).ls(Selector(["fill"], kind=["triton-kernel"]))
    with open(f"{entry.path}/fill.cubin", "r+b") as file:
        file.truncate(100)
    commented = edited(tmp_path, "7.0, mask=at < n)\n", "7.0, mask=at < n)  # a remark\n")
    assert work(workloads.run(warm, "fill", **commented)) == (1, 0)


def test_a_read_only_cache_serves_an_equivalent_where_it_lies(warm, tmp_path):
    commented = edited(tmp_path, "mask=at < n)\n", "mask=at < n)  # a remark\n")
    with read_only_copy(warm) as (root, stranger):
        assert workloads.run(root, "triton", prefix=stranger, env={"HOME": None}, **commented).idle


def test_a_key_that_differs_in_every_process_hits_and_leaves_nothing(empty, tmp_path):
    def job(root, shift, **env):
        return printed(script(root, UNSTABLE, TRITON_PRELUDE, "track", {"SHIFT": shift, **env}))

    cold = job(empty, 0)
    directories = sorted((empty / "triton").iterdir())
    warm = job(empty, 1000, CACHECTL_STRICT=1)
    assert (cold[:2], warm[:2]) == ([3, 3], [0, 0])
    assert cold[2] != warm[2] or version("triton").startswith("3.4")  # whose key holds no values
    assert sorted((empty / "triton").iterdir()) == directories

    Store(empty).push(tmp_path / "remote", Selector(used_by="last"))
    team = {"CACHECTL_REMOTE": tmp_path / "remote", "CACHECTL_PUSH": 1, "CACHECTL_STRICT": 1}
    assert job(tmp_path / "new", 2000, **team)[:2] == [0, 0] and report(tmp_path / "new")["fetched"] == 3
    assert len(Store().ls(state=tmp_path / "remote")) == 3

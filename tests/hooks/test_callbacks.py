"""Tunings that their frameworks will not store are ordinary entries, keyed by their callbacks and inputs too."""

import textwrap
from importlib.metadata import version

import pytest
from packaging.version import Version

from cachectl import Selector, Store
from cachectl.hooks.serve.callbacks import digest_of_callbacks
from tests import workloads
from tests.hooks.support import PRELUDE, TRITON_PRELUDE, block, printed, reasons, said, script, tunings
from tests.support import COMMAND, cachectl

PRE_HOOKS = """
    import shortcuts, stub_gpu, triton, triton.language as tl
    shortcuts.reuse_triton_key()
    stub_gpu.Tensor.shape, prepared = (int(os.environ.get("ROWS", 8)), 16), []

    def marking(mark):
        return lambda named: prepared.append(mark + 0)

    @triton.autotune([triton.Config({"BLOCK": 64}, pre_hook=marking(mark)) for mark in (1, 2, 3)], key=["n"])
    @triton.jit
    def fill(src, dst, n, BLOCK: tl.constexpr):
        tl.store(dst, 1.0)

    timed = []
    meter.slowdown = lambda block: timed.append(1) or 1 + abs(prepared[-1] - 2)
    stub_gpu.launch(fill, 8, None)
    print(json.dumps([prepared[-1], len(timed)]))
"""
GIVEN_INPUTS = """
    import kernels_tilelang as kernels, torch
    from tilelang.autotuner import set_autotune_inputs
    with set_autotune_inputs(torch.rand(4096), int(os.environ["LENGTH"])):
        kernels.double(4096)
    print(sum(meter.timed.values()))
"""


def digest(code):
    scope = {"__name__": "job", "Tensor": type("Tensor", (), {"shape": (), "dtype": "float32"})}
    exec(textwrap.dedent(code), scope)
    before = digest_of_callbacks([scope["callback"]])
    if scope.get("is_called"):
        scope["callback"]()
        assert digest_of_callbacks([scope["callback"]]) == before
    return before


@pytest.mark.parametrize(
    "code",
    [
        "callback = lambda: 1 + {}",
        "SIZE = {}\ncallback = lambda: SIZE",
        "SIZES = dict(rows={})\ncallback = lambda: SIZES['rows']",
        "helper = lambda: {}\ncallback = lambda: helper()",
        "callback = (lambda size: lambda: size)({})",
        "callback = lambda size={}: size",
        "from functools import partial\ncallback = partial(lambda size: size, size={})",
        "class Job:\n def supply(self): return self.size\njob = Job(); job.size = {}\ncallback = job.supply",
        "class Job:\n def __call__(self): return {}\ncallback = Job()",
        "import types\nsizes = types.ModuleType('sizes'); sizes.rows = {}\ncallback = lambda: sizes.rows",
        "x = Tensor(); x.shape = ({}, 4)\ninputs, seen = [x], []\ncallback = lambda: seen.append(inputs)",
    ],
)
def test_the_digest_covers_code_numbers_and_shapes_but_no_line(code):
    assert digest(code.format(1)) == digest("# a comment\n" + code.format(1)) != digest(code.format(2))


@pytest.mark.parametrize(
    "code",
    [
        "calls = []\ncallback = lambda: calls.append(1)",
        "calls = [0]\ndef callback(): calls[0] += 1",
        "calls = 0\ndef callback():\n global calls\n calls += 1",
        "class Job:\n calls = 0\n def supply(self): self.calls += 1\ncallback = Job().supply",
    ],
)
def test_the_digest_leaves_out_what_the_callback_itself_changes(code):
    assert digest(f"is_called = True\n{code}")


def test_the_digest_leaves_out_strings():
    assert len({digest(f"TOKEN = {token!r}\ncallback = lambda: TOKEN") for token in ("one", "another")}) == 1


@pytest.mark.frameworks
def test_the_winner_is_found_among_configs_that_differ_only_in_their_hooks(empty):
    def job(code=PRE_HOOKS, **env):
        done = script(empty, code, TRITON_PRELUDE, "track", env)
        assert not said(done)
        return printed(done)

    assert [job(), job()] == [[2, 3], [2, 0]]
    assert job(ROWS=9) == [2, 3] and reasons(empty) == {("triton-autotune", "fill"): {"new shape"}}
    assert not Store(empty).prune(superseded=True, dry_run=True).remove
    assert job(PRE_HOOKS.replace("mark + 0", "mark * 1")) == [2, 3]
    assert reasons(empty) == {("triton-autotune", "fill"): {"source changed"}}


@pytest.mark.frameworks
def test_given_inputs_are_part_of_a_tilelang_tunings_key(empty):
    timed = [
        printed(script(empty, GIVEN_INPUTS, PRELUDE, "track", {"LENGTH": length})) for length in (5, 5, 6)
    ]
    assert timed == [3, 0, 3 if Version(version("tilelang")) >= Version("0.1.13") else 0]


@pytest.mark.frameworks
def test_such_tunings_travel_and_are_validated_and_invalidated_like_any_other(empty, tmp_path):
    names, team = ("clear", "offset"), {"CACHECTL_REMOTE": tmp_path / "remote"}
    workloads.run(empty, *names, mode="track", fastest=64)
    workloads.run(empty, *names, mode="validate", fastest=256)
    assert {name: block(entry) for name, entry in tunings(empty).items()} == dict.fromkeys(names, 256)
    cachectl("verify", "--root", empty)
    Store(empty).push(tmp_path / "remote", Selector(used_by="last"))
    result = workloads.run(tmp_path / "new", *names, env=team, prefix=[*COMMAND, "run", "--strict", "--"])
    assert result.idle and result.winners == dict.fromkeys(names, 256)
    Store(empty).invalidate("clear")
    assert workloads.run(empty, *names, mode="track").timed == {"clear": 3}

"""Four ranks on gloo go through the named scenes. Each writes what it saw to RANK.jsonl in the directory.

    python ranks.py DIRECTORY SCENE...

They are forked after the imports, which take longer than most scenes.
"""

import json
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import tilelang
import tilelang.language as T
import torch
import torch.distributed as dist
from tilelang.jit import JITKernel
from tilelang.profiler import Profiler

from cachectl import hooks
from cachectl.bundle import arrow
from cachectl.hooks.distributed import messages

SIZE = 4
CPU = {"out_idx": [1], "target": "c", "target_host": "c", "execution_backend": "cython"}
CONFIGS = [{"block": 16}, {"block": 32}]
DIRECTORY = Path(sys.argv[1])
here = SimpleNamespace(rank=None, compiles=[], timed=0, broken=None)


def scaled(factor, block=16):
    @T.prim_func
    def main(X: T.Tensor((64,), "float32"), Y: T.Tensor((64,), "float32")):
        for i, j in T.grid(64 // block, block):
            Y[i * block + j] = X[i * block + j] * factor

    return main.with_attr("block", block)


def meter(compile_kernel):
    def counted(self, *args, **kwargs):
        started = time.time()
        try:
            if here.broken:
                here.broken()
            return compile_kernel(self, *args, **kwargs)
        finally:
            here.compiles.append([started, time.time()])

    return counted


def fake_bench(self, *args, **kwargs):
    """Left to themselves, rank 0 and the others would choose different winners."""
    here.timed += 1
    favourite = 32 if here.rank == 0 else 16
    return 1.0 if int(self.adapter.prim_func.attrs["block"]) == favourite else 2.0


def use_cache(name):
    os.environ["TILELANG_CACHE_DIR"] = str(DIRECTORY / "caches" / name)


def factor_of(kernel):
    x = torch.arange(1, 65, dtype=torch.float32)
    return (kernel(x) / x).unique().tolist()


def shared_directory():
    use_cache("shared")
    time.sleep(0.5 if here.rank == 0 else 0)  # the others are ready first
    return factor_of(hooks.compile(scaled(2), compile_once=True, **CPU))


def separate_directories():
    messages._CHUNK_BYTES = 4096  # so that a small bundle takes several
    return factor_of(hooks.compile(scaled(3), compile_once=True, compile_root=1, **CPU))


def decorator():
    @hooks.jit(compile_once=True, **CPU)
    def times(factor):
        return scaled(factor)

    times.compile_group = dist.new_group([2, 3])
    if here.rank < 2:
        return None
    kernel = times(4)
    if here.rank == 3:
        assert times(4) is kernel  # no second round, which rank 2 would never join
    return factor_of(kernel)


def tuning():
    @tilelang.autotune(configs=CONFIGS)
    @hooks.jit(compile_once=True, **CPU)
    def tuned(factor, block=16):
        return scaled(factor, block)

    tuned.compile_group = dist.new_group()
    if here.rank == 3:  # it has a winner of its own from an earlier job
        tuned.jit_impl.compile_once = False
        if os.fork() == 0:
            os._exit(tuned(5).config != {"block": 16})
        assert os.wait()[1] == 0
        tuned.jit_impl.compile_once = True
    kernel = tuned(5)
    return [factor_of(kernel), int(kernel.prim_func.attrs["block"])]


def unsaved_tuning():
    @tilelang.autotune(configs=CONFIGS, supply_prog=lambda parameters: [])
    @hooks.jit(compile_once=True, **CPU)
    def tuned(factor, block=16):
        return scaled(factor, block)

    kernel = tuned(6)
    return [factor_of(kernel), int(kernel.prim_func.attrs["block"])]


def under_hooks():
    undo = hooks.install("track")
    try:

        @tilelang.autotune(configs=CONFIGS[1:])
        @tilelang.jit(compile_once=True, compile_root=3, **CPU)
        def tuned(factor, block=16):
            return scaled(factor, block)

        return factor_of(tilelang.compile(scaled(7), compile_once=True, **CPU)) + factor_of(tuned(8))
    finally:
        undo()


def other_gpu():
    properties = SimpleNamespace(name="Other GPU" if here.rank == 2 else "Stub GPU")
    stock = dict(vars(torch.cuda))
    vars(torch.cuda).update(current_device=lambda: 0, get_device_properties=lambda device: properties)
    try:
        return factor_of(hooks.compile(scaled(9), compile_once=True, **CPU))
    finally:
        vars(torch.cuda).update(stock)


def unusable_cache():
    if here.rank == 1:
        (DIRECTORY / "caches" / "blocked").mkdir()
        (DIRECTORY / "caches" / "blocked" / ".cachectl").touch()
        use_cache("blocked")
    return factor_of(hooks.compile(scaled(10), compile_once=True, **CPU))


def root_fails():
    def fail():
        raise ValueError("ptxas ran out of registers")

    here.broken = fail if here.rank == 1 else None
    hooks.compile(scaled(11), compile_once=True, compile_root=1, **CPU)


def function_fails_on_root():
    @hooks.jit(compile_once=True, **CPU)
    def times(factor):
        assert here.rank != 0, "no such shape"
        return scaled(factor)

    times(14)


def restarted():
    """As torchrun leaves it: the store outlives ranks that died at different steps, and nodes count apart."""
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(here.rank // 2)
    group = dist.new_group(timeout=timedelta(seconds=60))
    store = dist.distributed_c10d._get_process_group_store(group)
    if here.rank == 1:
        store.set("cachectl/0/greeting/1", "earlier")
        store.set("cachectl/0/reply/earlier", "cachectl/earlier")
    dist.barrier()
    time.sleep(0.3 if here.rank == 1 else 0)  # so that the root meets the old greeting first
    use_cache("shared")
    return factor_of(hooks.compile(scaled(2), compile_once=True, compile_group=group, **CPU))


def two_threads():
    """Rank 0 is busy with a round of one group while its other thread has a round with another."""
    first, second = (
        dist.new_group([0, 1], timedelta(seconds=60)),
        dist.new_group([0, 2], timedelta(seconds=60)),
    )
    use_cache("shared")

    def compile_with(group):
        return factor_of(hooks.compile(scaled(2), compile_once=True, compile_group=group, **CPU))

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(compile_with, first) if here.rank == 0 else None
        time.sleep(0.3)
        result = compile_with(second) if here.rank in (0, 2) else None
        dist.barrier()  # only now does rank 1 join the first round
        return compile_with(first) if here.rank == 1 else waiting.result() if waiting else result


def bad_root():
    hooks.compile(scaled(12), compile_once=True, compile_root=SIZE, **CPU)


def leftovers():
    store = dist.distributed_c10d._get_default_store()
    return [key for key in store.list_keys() if "cachectl" in key]


def root_dies():
    group = dist.new_group(timeout=timedelta(seconds=2))
    here.broken = (lambda: os.kill(os.getpid(), signal.SIGKILL)) if here.rank == 0 else None
    hooks.compile(scaled(13), compile_once=True, compile_group=group, **CPU)


def play(scenes):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "gloo", f"file://{DIRECTORY}/store", timedelta(seconds=240), world_size=SIZE, rank=here.rank
    )
    for scene in scenes:
        dist.barrier()
        use_cache(str(here.rank))
        here.compiles, here.timed, here.broken = [], 0, None
        seen = {"scene": scene, "result": None, "error": None}
        try:
            seen["result"] = globals()[scene]()
        except Exception as error:
            seen["error"] = f"{type(error).__name__}: {error}"
        seen |= {"compiles": here.compiles, "timed": here.timed, "ended": time.time()}
        with open(DIRECTORY / f"{here.rank}.jsonl", "a") as file:
            print(json.dumps(seen), file=file)


if __name__ == "__main__":
    arrow.load("parquet")
    JITKernel._compile_and_create_adapter = meter(JITKernel._compile_and_create_adapter)
    Profiler.do_bench, Profiler._get_inputs = fake_bench, lambda self, *args, **kwargs: []
    for here.rank in range(SIZE):
        if os.fork() == 0:
            play(sys.argv[2:])
            sys.stdout.flush()
            os._exit(0)
    for _ in range(SIZE):
        os.wait()

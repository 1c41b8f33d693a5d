"""torch.compile with Inductor, from torch 2.11.

Its modules are imported late and in no fixed order, so each is patched by itself. No launch hook is added to
Triton, since that would turn Inductor's static launcher off.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress

from cachectl.formats.triton import SWITCHED_PTXAS
from cachectl.hooks.adapters.inductor import directories
from cachectl.hooks.patching import Hook, Patches, deferred, import_module
from cachectl.hooks.session import session
from cachectl.util.filesystem import with_one_retry

_graphs, _tuner = deferred(f"{__name__}.graphs"), deferred(f"{__name__}.tuner")
_functions, _libraries = deferred(f"{__name__}.functions"), deferred(f"{__name__}.libraries")
_timings, _dynamo_state = deferred(f"{__name__}.timings"), deferred(f"{__name__}.dynamo_state")
_unpacking, _launches = deferred(f"{__name__}.unpacking"), deferred(f"{__name__}.launches")

_HEURISTICS = "torch._inductor.runtime.triton_heuristics"
_launch_patches = Patches()


def keep_out_of_traces(patches: Patches) -> None:
    """Dynamo would trace the hooks of a kernel that a compiled function launches eagerly."""
    with suppress(Exception):
        sys.modules["torch._dynamo.trace_rules"].add("cachectl")


def patch_directories(patches: Patches) -> None:
    directories.leave_if_read_only(directories.INDUCTOR)
    if enter := getattr(sys.modules["torch._inductor.runtime.cache_dir_utils"], "temporary_cache_dir", None):
        patches.wrap_everywhere("torch", enter, directories.artifact_directory)


def patch_fresh_cache(patches: Patches) -> None:
    for name in ("fresh_cache", "fresh_inductor_cache"):
        _wrap_if_present(patches, sys.modules["torch._inductor.utils"], name, directories.fresh_cache)


def patch_ptxas_switch(patches: Patches) -> None:
    tasks = sys.modules["torch._inductor.runtime.compile_tasks"]
    if switch := getattr(tasks, "_set_triton_ptxas_path", None):
        patches.wrap_everywhere("torch", switch, _note_ptxas_switch)


def _note_ptxas_switch(original: Hook) -> None:
    before = os.environ.get("TRITON_PTXAS_PATH")
    original()
    if (after := os.environ.get("TRITON_PTXAS_PATH")) and after != before:
        os.environ[SWITCHED_PTXAS] = after


def patch(patches: Patches) -> None:
    codecache = sys.modules["torch._inductor.codecache"]
    patches.wrap(codecache.FxGraphCache, "prepare_key", _graphs("prepare_key"))
    patches.wrap(codecache.FxGraphCache, "load_with_key", _graphs("load_with_key"))
    patches.wrap(codecache.FxGraphCache, "_lookup_graph", _graphs("look_up_graph"))
    patches.wrap(codecache.FxGraphCache, "_get_tmp_dir_for_key", _graphs("directory_for_key"))
    patches.wrap(codecache.PersistentCache, "lookup", _timings("look_up_race"))
    patches.wrap(codecache.LocalCache, "lookup", _timings("look_up_value"))
    patches.wrap(codecache.LocalCache, "set_value", _timings("store_value"))
    patches.wrap(codecache, "write_atomic", with_one_retry)
    patches.wrap(codecache, "write", _libraries("write_source"))
    _wrap_if_present(patches, codecache.CompiledFxGraph, "write_to_disk", _libraries("write_wrapper"))
    _wrap_if_present(patches, codecache, "_precompile_header", _libraries("precompile_header"))
    patches.wrap(codecache.CppBuilder, "build", _libraries("build"))
    patches.wrap(codecache.InductorCacheArtifact, "populate_cache", _unpacking("unpack_graph"))
    winners = import_module("torch._inductor.runtime.autotune_cache").AutotuneCacheArtifact
    patches.wrap(winners, "populate_cache", _unpacking("unpack_winner"))


def patch_bundler(patches: Patches) -> None:
    bundler = sys.modules["torch._inductor.triton_bundler"].TritonBundler
    patches.wrap(bundler, "read_and_emit", _unpacking("unpack_kernels"))


def patch_compiler(patches: Patches) -> None:
    compile_fx = sys.modules["torch._inductor.compile_fx"]
    patches.wrap(compile_fx, "_compile_fx_inner", _graphs("load_or_compile"))
    patches.wrap(compile_fx, "fx_codegen_and_compile", _graphs("compile_graph"))


def patch_function_cache(patches: Patches) -> None:
    module = sys.modules["torch._functorch._aot_autograd.autograd_cache"]
    cache = module.AOTAutogradCache
    patches.wrap(module, "autograd_cache_key", _functions("make_key"))
    patches.wrap(cache, "try_load", _functions("try_load"))
    patches.wrap(cache, "_lookup", _functions("look_up"))
    patches.wrap(cache, "save", _functions("save"))
    patches.wrap(cache, "_write_to_local_cache", _functions("write"))
    patches.wrap(cache, "_get_tmp_dir_for_key", _graphs("directory_for_key"))


def patch_profiles(patches: Patches) -> None:
    pgo = sys.modules["torch._dynamo.pgo"]
    patches.wrap(pgo, "get_local_code_state", _dynamo_state("load_profile"))
    patches.wrap(pgo, "put_local_code_state", _dynamo_state("save_profile"))


def patch_packages(patches: Patches) -> None:
    package = sys.modules["torch._dynamo.package"]
    patches.wrap(package.CompilePackage, "install", _dynamo_state("install_package"))
    patches.wrap(package.DiskDynamoCache, "write", _dynamo_state("save_package"))


def patch_tuner(patches: Patches) -> None:
    heuristics = sys.modules[_HEURISTICS]
    tuner = heuristics.CachingAutotuner
    patches.wrap(heuristics.AutotuneCache, "create", _tuner("open_winner"))
    _wrap_if_present(patches, tuner, "recheck_autotune_cache", _tuner("follow_the_cache"))
    patches.wrap(tuner, "_precompile_worker", _tuner("compile_candidates"))
    patches.wrap(tuner, "autotune_to_one_config", _tuner("choose_winner"))
    patches.wrap(tuner, "_coordinate_descent_tuning", _tuner("descend"))
    if static := getattr(heuristics, "StaticTritonCompileResult", None):
        patches.wrap(static, "reload_cubin_path", _tuner("load_binary"))
    _wrap_if_present(patches, tuner, "_combo_sequential_autotune", _tuner("search"))
    patches.on_undo(_launch_patches.undo)
    _watch_launches_if_needed()


def _watch_launches_if_needed() -> None:
    """A kernel with a cached winner passes no other hook. Mode `track` must not pay for this one."""
    _launch_patches.undo()
    if session.settings.modes & {"record", "replay"} and (heuristics := sys.modules.get(_HEURISTICS)):
        _launch_patches.wrap(heuristics, "check_autotune_cache", _launches("show_configs"))
        for tuner in (heuristics.CachingAutotuner, heuristics.DebugAutotuner):
            _launch_patches.set(tuner, "run", _launches("watching_first_launch")(tuner.run))


def forget_tunings() -> None:
    _watch_launches_if_needed()
    if launches := sys.modules.get(f"{__name__}.launches"):
        launches.forget()


def patch_fusions(patches: Patches) -> None:
    scheduling = sys.modules["torch._inductor.codegen.triton"].TritonScheduling
    patches.wrap(scheduling, "benchmark_codegened_module", _timings("time_fusion"))


def patch_multi_kernel(patches: Patches) -> None:
    call = sys.modules["torch._inductor.codegen.multi_kernel"].MultiKernelCall
    patches.wrap(call, "benchmark_sub_kernels", _tuner("choose_sub_kernel"))


def _wrap_if_present(patches: Patches, owner: object, name: str, hook: Hook) -> None:
    """Only for steps that some releases lack. Any other missing name must fail, or misses would go unseen."""
    if hasattr(owner, name):
        patches.wrap(owner, name, hook)

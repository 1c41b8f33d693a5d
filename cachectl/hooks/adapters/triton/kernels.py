"""Triton's compiles, of kernels and of the modules that launch them."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import triton
from triton.compiler import ASTSource, make_backend
from triton.runtime.cache import FileCacheManager

from cachectl.formats.base.values import join_values
from cachectl.formats.installed import start_finding_build
from cachectl.formats.triton import MODULE
from cachectl.formats.triton.contents import arch_name
from cachectl.hooks.adapters.triton import FRONT_END, KERNEL_KEY
from cachectl.hooks.adapters.triton.programs import KernelProgram, debugging_switch
from cachectl.hooks.explain.arguments import public_texts
from cachectl.hooks.explain.definitions import closure_of, closure_text, kernel_name, parts_of
from cachectl.hooks.explain.texts import call_text, cut, short_hash, stable_repr
from cachectl.hooks.frameworks import GENERATED_PACKAGES
from cachectl.hooks.interruptions import as_hook
from cachectl.hooks.patching import Hook
from cachectl.hooks.serve import gpu, tracking
from cachectl.hooks.serve.context import context, within
from cachectl.hooks.serve.probes import answer, ask_for, is_asked_for
from cachectl.hooks.serve.request import Place, Request
from cachectl.hooks.serve.serving import Loaded, load_proved, serve, unloadable
from cachectl.hooks.session import UNWRITABLE, session
from cachectl.machine import Gpu
from cachectl.model.cache import Cache, absolute
from cachectl.model.names import KernelName
from cachectl.model.private_texts import is_plain, screened
from cachectl.model.program_keys import native_key
from cachectl.util.filesystem import with_one_retry

PROGRAM = "_cachectl_program_id"  # an attribute of each compiled kernel
_KERNEL_PATH, TUNING_PATH = "the path of a kernel", "the path of a tuning"  # what a probe may ask for
CONFIG_OPTIONS = {"num_warps": 4, "num_stages": 3, "num_ctas": 1, "maxnreg": None}  # with their defaults
# Triton hashes its library before its first lookup, so a new machine does both at once.
_loaded_build = start_finding_build("triton")
_NAMED_OPTIONS = (*CONFIG_OPTIONS, "debug", "enable_fp_fusion", "ir_override")


def current_gpu() -> Gpu | None:
    with suppress(Exception):  # compiling for a named target needs no driver
        return gpu.describe(triton.runtime.driver.active.get_device_interface())
    return None


def place(directory: str, *file: str) -> Place:
    root, key = os.path.split(absolute(directory))
    return Place(Cache("triton", root, "Triton"), "/".join([key, *file]))


def require_file_cache() -> None:
    manager = triton.knobs.cache.manager_class
    if manager and not issubclass(manager, FileCacheManager):
        raise NotImplementedError(f"its cache is kept by {manager.__name__}")


def _triton_key() -> str:
    """It hashes Triton's own files, once in each process."""
    return str((getattr(triton.runtime.cache, "triton_key", None) or triton.compiler.compiler.triton_key)())


def compiler(target: Any) -> dict[str, Any]:
    target = target or triton.runtime.driver.active.get_current_target()
    variables = sorted(triton._C.libtriton.get_cache_invalidating_env_vars().items())
    backend = make_backend(target).hash()
    # torch.compile's worker processes switch to torch's own ptxas, so one program can meet two.
    tools = {"ptxas": release[1]} if (release := re.search(r"release [\d.]+, V([\d.]+)", backend)) else {}
    return {
        "target": arch_name(target.backend, target.arch),
        "producer": f"triton {triton.__version__}",
        "build": _loaded_build(),
        "toolchain": short_hash(_triton_key(), backend, variables),
        "variables": dict(variables) | tools,
    }


def describe(request: Request, function: Any, arguments: str, values: Iterable[Any]) -> None:
    """Name the request after a `JITFunction`. `arguments` are not screened yet, and `values` are what they show."""
    request.kernel, request.call = kernel_name(function.fn), f"{arguments} {closure_text(function.fn)}"
    request.public = public_texts([*values, *closure_of(function.fn).values()], function.fn)
    request.source_traits = partial(_source_traits, function)


def _source_traits(function: Any) -> dict[str, Any]:
    """`text` is as `source`, without what changes when nothing was edited: line numbers and addresses."""
    known = context.shared_work.traits if context.shared_work else {}
    if function.cache_key not in known:
        constants = (value for value, _ in function.used_global_vals.values())
        texts = [stable_repr(value) for value in constants if isinstance(value, triton.language.constexpr)]
        own = {"source": short_hash(function.cache_key), "text": short_hash(function.src, texts)}
        known[function.cache_key] = own | parts_of(function.fn)
    return known[function.cache_key]


class CacheCall:
    """One call of a function of Triton's that looks an entry up, and builds it if it is missing.

    The hook on the cache manager serves the lookup. After a miss it begins the build and lets Triton go on. The
    key's lock is then held until the function returns.
    """

    def __init__(self, request: Request, call_triton: Callable[[], Any]) -> None:
        self.request, self._call_triton = request, call_triton
        self.is_building = False
        self.loaded: Loaded | None = None
        self._until_return = ExitStack()

    def run(self) -> Any:
        try:
            with self._until_return, within(call=self, probe=None):
                if self.request.not_cacheable:
                    self._serve(lambda: None)
                result = with_one_retry(self._call_triton)
                if self.loaded:
                    self.loaded.record_hit(self.request)
        except FileNotFoundError:
            if not (self.loaded and self.loaded.has_vanished()):
                raise
            self.loaded = None
            return self.run()
        return tracking.labelled(result, self.request)

    def read_cache(self, where: Place, load: Callable[[], Any]) -> Any:
        """What `load` gives for the proved entry. None makes Triton build it."""
        if self.is_building:
            self.request.places = self.request.places or [where]
        else:
            self.request.places = [where]
            self._serve(load)
        return self.loaded and self.loaded.value

    def _serve(self, load: Callable[[], Any]) -> None:
        request = self.request
        self.loaded = self._until_return.enter_context(serve(request, partial(load_proved, request, load)))
        if not self.loaded:
            self.begin_build()

    def begin_build(self) -> None:
        from cachectl.hooks.serve.misses import compiling

        self._until_return.enter_context(compiling(self.request))
        self.is_building, self.loaded = True, None
        if self.request.kind == MODULE:  # the driver's is built before the first kernel needs that key
            from cachectl.hooks.timing.parallel_compile import meanwhile

            self._until_return.enter_context(meanwhile(_triton_key))


class KernelCall(CacheCall):
    def __init__(self, src: Any, target: Any, options: Any, compile: Callable[[Any], Any]) -> None:
        """`compile` is Triton's own function, with all arguments but the source."""
        request = Request("triton-kernel", getattr(src, "name", None) or os.path.basename(str(src)))
        self.src, self._options = src, options
        src = copy.copy(src)  # it may get a module that the front end has made ahead
        super().__init__(request, partial(compile, src))
        self.program: KernelProgram | None = None
        request.compiler_traits, request.not_cacheable = partial(compiler, target), why_not_cacheable()
        if target is None or "compile" in getattr(getattr(src, "fn", None), "__dict__", {}):
            request.gpu = current_gpu  # it is being launched, so asking for the GPU initialises nothing new
        if isinstance(src, ASTSource):
            _describe_kernel(request, src)
            source_traits = request.source_traits
            request.source_traits = lambda: source_traits() | _variant(src, options)
            if not (request.kernel.module or "").startswith(GENERATED_PACKAGES):
                self.program = KernelProgram(request, src, options, compile)

    def compile(self) -> Any:
        request, kernel = self.request, self.run()
        if isinstance(self.src, ASTSource):
            kernel.src = self.src
        setattr(kernel, PROGRAM, request.program_id() if request.places else None)
        # It may lie under another key, and Inductor finds it by its hash.
        if request.other_keys or request.is_key_fixed:
            kernel.hash = kernel.metadata.hash
        return kernel

    @property
    def name_in_tuning(self) -> str:
        return short_hash(self.src.hash(), self._options)

    def find_place(self) -> None:
        self.request.places = [place(ask_for(_KERNEL_PATH, self._call_triton))]

    def program_id(self) -> str | None:
        """Without a lookup or a compile."""
        if self.program:
            self.find_place()
        return self.request.program_id()


def why_not_cacheable() -> str | None:
    always = "TRITON_ALWAYS_COMPILE is set" if triton.knobs.compilation.always_compile else None
    return debugging_switch() or always


def compile_kernel(
    original: Hook, src: Any, target: Any = None, options: Any = None, *args: Any, **kwargs: Any
) -> Any:
    require_file_cache()
    call = KernelCall(src, target, options, lambda source: original(source, target, options, *args, **kwargs))
    answer(call.request.kernel, call)  # a tuning may want its candidate's program, or to compile it elsewhere
    begun = context.shared_work.compiles if context.shared_work and call.program else None
    kernel = (begun.pop(call.name_in_tuning, call.compile) if begun else call.compile)()
    if call.request.sweep:
        kernel.launch_metadata = partial(_notice_launch, kernel, call.request.kernel)
    return kernel


def _notice_launch(kernel: Any, name: KernelName, /, *args: Any, **kwargs: Any) -> Any:
    """A candidate stays in Triton's memory. If the program launches it later, a warm process needs it too."""
    if not (context.sweep and context.sweep.kernel == name):
        as_hook(mark_needed, kernel)
    return type(kernel).launch_metadata(kernel, *args, **kwargs)


def mark_needed(kernel: Any) -> None:
    vars(kernel).pop("launch_metadata", None)
    tracking.record_needed(kernel)


def call_jit_hook(original: Hook, function: Any, *args: Any, **kwargs: Any) -> Any:
    """The program's `jit_cache_hook` is for the compiles that it asks for, and a probe is none."""
    is_probed = context.probe and is_asked_for(kernel_name(function.fn))
    return None if is_probed else original(function, *args, **kwargs)


def submit_compile(original: Hook, mode: Any, key: Any, compile: Hook, *args: Any, **kwargs: Any) -> Any:
    """An asynchronous compile runs on a thread that knows nothing of the tuning that asked for it."""
    sweep = context.sweep
    if context.probe:
        return compile()

    def compile_in_context() -> Any:
        with within(sweep=sweep):
            return compile()

    return original(mode, key, compile_in_context, *args, **kwargs)


def _variant(src: Any, options: Any) -> dict[str, Any]:
    given = options if isinstance(options, dict) else {}
    named = {name: given[name] for name in _NAMED_OPTIONS if given.get(name)}
    return {
        "variant": short_hash(src.attrs, options),
        "alignment": short_hash(src.attrs)[:8],
        "aligned": [
            src.fn.arg_names[at[0]]
            for at, attributes in src.attrs.items()
            if "divisibility" in str(attributes)
        ],
        "options": named,
    }


def _describe_kernel(request: Request, src: Any) -> None:
    kinds = [str(kind) for kind in src.signature.values() if kind != "constexpr"]
    names = request.parameters = src.fn.arg_names
    constants = {".".join([names[at[0]], *map(str, at[1:])]): value for at, value in src.constants.items()}
    types, values = join_values(kinds), call_text((), constants)
    describe(request, src.fn, ", ".join(filter(None, [types, cut(values)])), constants.values())
    request.public += tuple(kind for kind in dict.fromkeys(kinds) if not is_plain(kind))
    request.arguments = screened(", ".join(filter(None, [types, values])), request.public)


def build_module(original: Hook, *args: Any, **kwargs: Any) -> Any:
    require_file_cache()
    return CacheCall(Request(MODULE, None), partial(original, *args, **kwargs)).run()


def _module_call() -> CacheCall | None:
    return context.call if type(context.call) is CacheCall else None


def get_group(original: Hook, manager: Any, filename: str) -> Any:
    answer(_KERNEL_PATH, manager.cache_dir)
    if is_asked_for(FRONT_END):
        return None
    if not isinstance(call := context.call, KernelCall):
        return original(manager, filename)
    request = call.request
    if debugging_switch():  # such a build must never be found again
        from cachectl.hooks.serve.directory_marks import DEBUGGING, is_marked

        if not is_marked(triton.knobs.cache.dir, DEBUGGING):
            manager.cache_dir = session.fallback_directory("debugging", manager.key)
        return None

    def load() -> Any:
        point_at(manager, request.places[0])
        group = original(manager, filename)
        if not (group and filename in group):
            if manager.has_file(f"__grp__{filename}"):
                request.damage = (
                    "its paths lead to where the cache lay before; `cachectl verify --repair` mends that"
                )
            return None
        # The paths of a copied entry lead to the original's files, which were not checked.
        return {name: os.path.join(manager.cache_dir, name) for name in group}

    group = call.read_cache(place(manager.cache_dir), load)
    point_at(manager, request.places[0])
    return group


def point_at(manager: Any, where: Place) -> None:
    """Make a cache manager use the key that the lookup has chosen, which may name the program."""
    if manager.key != where.key:
        if native_key(where.key) != native_key(manager.key):
            with suppress(OSError):  # a key that differs in every process would leave one each time
                os.rmdir(manager.cache_dir)
        FileCacheManager.__init__(manager, where.key)


def get_file(original: Hook, manager: Any, filename: str) -> Any:
    # Computing a tuning's path may start the driver, which looks up a module of its own.
    if filename.endswith(".autotune.json"):
        answer(TUNING_PATH, os.path.join(manager.cache_dir, filename))
        if isinstance(context.call, Place):
            point_at(manager, context.call)
    if call := _module_call():
        call.request.name = filename.partition(".")[0]
        return call.read_cache(place(manager.cache_dir, filename), partial(original, manager, filename))
    return original(manager, filename)


def _write_elsewhere(manager: Any, error: OSError) -> None:
    """Triton reads what it compiled back from disk, so without a place to write the job would end."""
    if error.errno not in UNWRITABLE:
        raise error
    session.cannot_write(error)
    with suppress(OSError):
        manager.cache_dir = session.fallback_directory("triton", manager.key)


def open_directory(original: Hook, manager: Any, *args: Any, **kwargs: Any) -> None:
    answer(KERNEL_KEY, (args, kwargs))
    try:
        with_one_retry(original, manager, *args, **kwargs)
    except OSError as error:
        if error.errno not in UNWRITABLE:  # in an unwritable cache, `put` writes elsewhere
            raise


def put(original: Hook, manager: Any, data: Any, filename: str, *args: Any, **kwargs: Any) -> Any:
    if (call := _module_call()) and call.loaded:  # Triton has found it, and still built another
        unloadable(call.request, "Triton could not import it")
        call.begin_build()
    if isinstance(context.call, KernelCall) and context.call.program and filename.endswith(".source"):
        context.call.program.text = data = context.call.program.text or str(data)
    with suppress(OSError):  # the directory has left with an unusable entry, if one was set aside
        os.makedirs(manager.cache_dir, exist_ok=True)
    try:
        return with_one_retry(original, manager, data, filename, *args, **kwargs)
    except OSError as error:
        _write_elsewhere(manager, error)
        return original(manager, data, filename, *args, **kwargs)

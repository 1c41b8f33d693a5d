"""torch.compile's cache of functions, graphs, generated code and tunings."""

from cachectl.formats.spec import ANY_PROGRAM, Framework, Home, Kind, Layout, Role

FUNCTION, GRAPH, CODE = "inductor-function", "inductor-graph", "inductor-code"
WINNER, TIMINGS = "inductor-autotune", "inductor-timings"
PICKLED = (FUNCTION, GRAPH)

BEFORE = "inductor <"  # followed by a release, it is the producer of what only older ones write
OPERATOR_LINK = "operator "  # followed by its name
OPERATORS = "operators"  # the fact with those of the traced function, which its graphs may have inlined
INSTRUCTION_SETS = "instruction_sets"  # the fact that says what CPU a C++ kernel was built on
VECTOR_BITS = "vector_bits"  # the fact with the register width that C++ was generated for; 0 if it is unknown

HASH, _FOLDER = "[a-z2-7]{51}", "[a-z2-7]{2}"
SOURCE_KEY = rf"{_FOLDER}/c{HASH}\.py"
WINNER_KEY = rf"{_FOLDER}/(?:[0-9a-f]{{64}}|c{HASH})\.best_config"  # old releases name it after its kernel
_LIBRARY = Layout(
    # One without `.main` is a probe of the CPU's vector instructions, or an old release's kernel.
    rf"{_FOLDER}/c{HASH}(?:\.main)?\.so",
    binary=["*.so"],
    anchor=["*.so"],
    is_file=True,
    companion=(".so", ".cpp"),
    is_filled_in_place=True,
)

SPEC = Framework(
    "inductor",
    "torch.compile",
    order=6,
    kinds=[
        Kind(FUNCTION, Role.SHARED_CODE, Layout(f"aotautograd/a{HASH}{ANY_PROGRAM}")),
        Kind(GRAPH, Role.KERNEL, Layout(f"fxgraph/{_FOLDER}/f{HASH}{ANY_PROGRAM}")),
        Kind(WINNER, Role.TUNING, Layout(WINNER_KEY, is_file=True)),
        Kind(TIMINGS, Role.TIMINGS, Layout("cache/[0-9a-f]{64}", is_file=True), has_producer=False),
        Kind(
            CODE,
            Role.SHARED_CODE,
            Layout(SOURCE_KEY, source=["*.py"], is_file=True),
            _LIBRARY,
            holds_libraries=True,
        ),
    ],
    homes=[Home("$TORCHINDUCTOR_CACHE_DIR", "{tmp}/torchinductor_{safe_user}")],
    inside={
        "vLLM": [
            "torch_compile_cache/torch_aot_compile/*/inductor_cache",
            "torch_compile_cache/*/rank_*/inductor_cache",
        ],
        "SGLang": ["inductor", "torch_compile_cache/*/rank_*/*/inductor_cache"],
        "SGLang Diffusion": ["torch_compile_cache/inductor"],
    },
    per_device={"triton": "triton"},  # unless TRITON_CACHE_DIR is set
    ignored_names=["locks", "precompiled_headers", "dynamo", "aoti_eager"],
    restores_other_families=True,
    distributions=["torch"],
    patches={
        "torch._dynamo.trace_rules": "keep_out_of_traces",
        "torch._dynamo.pgo": "patch_profiles",
        "torch._dynamo.package": "patch_packages",
        "torch._inductor.runtime.cache_dir_utils": "patch_directories",
        "torch._inductor.runtime.compile_tasks": "patch_ptxas_switch",
        "torch._inductor.utils": "patch_fresh_cache",
        "torch._inductor.codegen.multi_kernel": "patch_multi_kernel",
        "torch._inductor.codegen.triton": "patch_fusions",
        "torch._inductor.codecache": "patch",
        "torch._inductor.compile_fx": "patch_compiler",
        "torch._inductor.runtime.triton_heuristics": "patch_tuner",
        "torch._functorch._aot_autograd.autograd_cache": "patch_function_cache",
        "torch._inductor.triton_bundler": "patch_bundler",
    },
    packages=["sympy"],
    compiler_packages=["torch"],
    generated_packages=["torch._inductor.runtime.compile_tasks."],
    compiling_modules=["torch._inductor.", "torch._functorch.", "torch.fx.", "sympy."],
)

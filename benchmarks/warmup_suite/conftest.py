"""Counts real compiles in the frameworks themselves, so that runs with and without cachectl compare."""

import os


def pytest_collection_finish():
    path = os.environ.get("WARMUP_COMPILE_LOG")
    if not path:
        return
    import triton
    from tilelang.jit import JITKernel

    def count(framework):
        with open(path, "a") as file:
            file.write(f"{framework}\n")

    def compile_and_count(*args, **kwargs):
        adapter = stock(*args, **kwargs)
        count("tilelang")
        return adapter

    stock, JITKernel._compile_and_create_adapter = JITKernel._compile_and_create_adapter, compile_and_count
    triton.knobs.compilation.listener = lambda *, cache_hit, **details: cache_hit or count("triton")

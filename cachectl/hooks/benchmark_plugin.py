"""The name under which users load the benchmark plugin: `pytest -p cachectl.hooks.benchmark_plugin`."""

from cachectl.benchmarking.plugin import *  # noqa: F403

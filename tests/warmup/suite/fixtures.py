"""Benchmarks over `tests/workloads`, whose winner depends on whether other workers are running.

Tests copy this directory, and call this file conftest.py only there, where their own pytest cannot see it.
"""

import json
import os
import signal
import sys
from types import SimpleNamespace

import pytest

sys.path.insert(0, os.environ["WORKLOADS"])


@pytest.fixture
def launch(request):
    if all("triton" in item.path.name for item in request.session.items):
        # Triton imports torch only to know its tensor class, which takes longer than these tests.
        cuda = SimpleNamespace(empty_cache=lambda: None)
        sys.modules.setdefault("torch", SimpleNamespace(Tensor=type("Tensor", (), {}), cuda=cuda))
    import meter
    import program

    contended = os.environ.get("CACHECTL_MODE") == "warmup"
    meter.options = program.parse(
        [f"--fastest={64 if contended else 256}", *os.environ.get("OPTIONS", "").split()]
    )

    def perform(step):
        if os.environ.get("KILLED_AT") == f"{os.environ.get('CACHECTL_MODE')} {step}":
            os.kill(os.getpid(), signal.SIGKILL)
        meter.compiled.clear()
        meter.timed.clear()
        winner = program.perform(step)
        seen = {"step": step, "winner": winner, "mode": os.environ.get("CACHECTL_MODE")}
        with open("seen.jsonl", "a") as file:
            print(
                json.dumps(seen | {"compiled": meter.compiled.total(), "timed": meter.timed.total()}),
                file=file,
            )

    return perform

import os
from collections import Counter
from types import SimpleNamespace

import pytest

from cachectl.hooks.suites.worker_gpus import NEIGHBOURS_VARIABLE, spread_over_gpus
from cachectl.machine.gpus import listed_gpus
from cachectl.util import parallel
from tests.warmup.helpers import write


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "350000 100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "800000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    assert parallel.usable_cores(write(tmp_path, files)) == cores


@pytest.mark.parametrize(
    ("visible", "listing", "gpus"),
    [
        ("4, GPU-ab", "", ["4", "GPU-ab"]),
        ("", "GPU 0: H100 (UUID: GPU-a)", []),
        ("1,-1,2", "", ["1"]),
        (None, "GPU 0: H100 (UUID: GPU-a)\nGPU 1: H100 (UUID: GPU-b)", ["0", "1"]),
        (None, "GPU 0: H100 (UUID: GPU-a)\n  MIG 3g.40gb Device 0: (UUID: MIG-c)", ["MIG-c"]),
    ],
)
def test_gpus_come_from_the_variable_or_else_from_nvidia_smi(tmp_path, monkeypatch, visible, listing, gpus):
    (write(tmp_path, {"nvidia-smi": f"#!/bin/sh\necho '{listing}'"}) / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert listed_gpus() == gpus


@pytest.mark.parametrize(
    ("visible", "workers", "shares"),
    [
        (None, 3, {"GPU-whole": 1, "MIG-large": 1, "MIG-small": 1}),
        (None, 11, {"GPU-whole": 7, "MIG-large": 3, "MIG-small": 1}),
        ("MIG-small,MIG-large", 4, {"MIG-large": 3, "MIG-small": 1}),
    ],
)
def test_workers_of_a_mixed_node_are_spread_by_size(tmp_path, monkeypatch, visible, workers, shares):
    listing = (
        "GPU 0: H100 (UUID: GPU-split)\n"
        "  MIG 1g.10gb     Device  0: (UUID: MIG-small)\n"
        "  MIG 3g.40gb     Device  1: (UUID: MIG-large)\n"
        "GPU 1: H100 (UUID: GPU-whole)"
    )
    (write(tmp_path, {"nvidia-smi": f"#!/bin/sh\necho '{listing}'"}) / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    specs = [SimpleNamespace(popen=True, env={}) for _ in range(workers)]
    spread_over_gpus(specs)
    assert Counter(spec.env["CUDA_VISIBLE_DEVICES"] for spec in specs) == shares
    assert {spec.env["CUDA_VISIBLE_DEVICES"]: int(spec.env[NEIGHBOURS_VARIABLE]) for spec in specs} == shares

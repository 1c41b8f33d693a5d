"""The processes of a machine share its cores and its memory for compiling."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cachectl.hooks.timing import slots
from cachectl.machine.memory import available_bytes

GIB = 1 << 30
HOLDER = """
import os
from cachectl.hooks.timing import slots
os.sched_getaffinity, slots.usable_cores, slots.available_bytes = lambda pid: {0, 1}, lambda: 2, lambda: 1 << 40
with slots.take_slot():
    print(flush=True)
    input()
"""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def configure(cores, memory=1 << 40):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(cores)))
        monkeypatch.setattr(slots, "usable_cores", lambda: cores)
        monkeypatch.setattr(slots, "available_bytes", lambda: memory)
        monkeypatch.setattr(slots, "_queue", slots._Queue())

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return configure


def another_process():
    holder = subprocess.Popen([sys.executable, "-c", HOLDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    holder.stdout.readline()
    return holder


def wait_for_a_slot():
    got_one = threading.Event()
    threading.Thread(target=lambda: slots.take_slot().close() or got_one.set(), daemon=True).start()
    return got_one


@pytest.mark.parametrize(("cores", "memory", "at_once"), [(2, 64 * GIB, 2), (8, 2.5 * GIB, 2), (8, 0, 1)])
def test_as_many_threads_compile_as_cores_and_memory_allow(machine, cores, memory, at_once):
    machine(cores, int(memory))
    inside, crowds, together = set(), [], threading.Barrier(at_once, timeout=60)

    def compile_one(number):
        with slots.take_slot():
            inside.add(number)
            together.wait()
            threading.Event().wait(0.02)
            crowds.append(len(inside))
            inside.remove(number)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(compile_one, range(8)))
    assert max(crowds) == at_once


def test_slots_are_shared_between_processes_and_a_killed_one_gives_its_back(machine):
    machine(2)
    with slots.take_slot(), another_process() as holder:
        got_one = wait_for_a_slot()
        assert not got_one.wait(0.2)
        holder.send_signal(signal.SIGKILL)
        assert got_one.wait(20)


def test_beside_frozen_holders_a_process_compiles_one_kernel_at_a_time(machine, monkeypatch):
    machine(2)
    monkeypatch.setattr(slots, "PATIENCE_SECONDS", 0.1)
    with another_process() as first, another_process() as second:
        with slots.take_slot():
            got_another = wait_for_a_slot()
            assert not got_another.wait(0.3)
        assert got_another.wait(20)
        first.kill()
        second.kill()


def test_without_a_usable_directory_nobody_waits(machine, tmp_path):
    machine(1)
    (tmp_path / f"cachectl-cores-{os.getuid()}").write_text("a file in the way")
    with slots.take_slot():
        assert wait_for_a_slot().wait(20)


def group(limit, used, reclaimable=0):
    return {
        "memory.max": limit,
        "memory.current": used,
        "memory.stat": f"anon 1\ninactive_file {reclaimable}\n",
    }


VERSION_1 = {
    "memory.limit_in_bytes": 900,
    "memory.usage_in_bytes": 500,
    "memory.stat": "total_inactive_file 7",
}


@pytest.mark.parametrize(
    ("own", "groups", "left"),
    [
        ("0::/", {}, 8192),
        ("0::/", {"": group("max", 5)}, 8192),
        ("0::/", {"": group(4000, 3500, reclaimable=1000)}, 1500),
        ("0::/job/step", {"job": group(3000, 1000), "job/step": group("max", 1000)}, 2000),
        ("4:memory:/elsewhere", {"memory": VERSION_1}, 407),
    ],
)
def test_free_memory_is_the_least_of_the_machines_and_its_groups(tmp_path, own, groups, left):
    files = {"proc/meminfo": "MemTotal: 99 kB\nMemAvailable:      8 kB\n", "proc/self/cgroup": f"{own}\n"}
    files |= {f"groups/{path}/{name}": text for path, each in groups.items() for name, text in each.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert available_bytes(str(tmp_path / "groups"), str(tmp_path / "proc")) == left

"""What any job takes on a new machine that has only the remote's address, beside the same job on a warm one.

    python benchmarks/new_machine.py [--rounds 3] [--work DIR] [--root ROOT] [--url URL] -- COMMAND...

One machine runs the command with `push` on. Then it runs it warm, in turns with new machines, whose roots are empty.
Exits 1 if a new machine takes over 1.2 times the faster of the two warm times.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from measuring import print_table, work_directory

from cachectl import Store

MAX_RATIO = 1.2
WARM, WARM_HOOKED, NEW = "Warm, without hooks", "Warm, under the hooks", "Empty root and a remote"
COUNTS = ("fetched", "compiles", "tunes")


class Run(NamedTuple):
    seconds: float
    report: dict | None = None


class Machine(NamedTuple):
    home: Path  # for what is kept outside the root
    root: Path

    def run(self, command, **variables):
        (self.home / "tmp").mkdir(parents=True, exist_ok=True)
        variables |= {"TMPDIR": str(self.home / "tmp"), "XDG_CACHE_HOME": str(self.home / "cache")}
        variables |= {name: path for name, path in Store(self.root).locations.environment().items() if path}
        started = time.perf_counter()
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        seconds = time.perf_counter() - started
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        print(f"{self.home.name}: {seconds:.1f} s", file=sys.stderr, flush=True)
        return Run(seconds)

    def run_hooked(self, command, remote="", push=False):
        hooked = [sys.executable, "-m", "cachectl", "run", "--", *command]
        run = self.run(hooked, CACHECTL_REMOTE=remote, CACHECTL_PUSH=str(int(push)))
        return run._replace(report=Store(self.root).report())


def measure(options, work):
    command, url = options.command, options.url or str(work / "remote")
    first = Machine(work / "first", options.root or work / "first" / "root")
    first.run_hooked(command, url, push=True)
    runs = {WARM: [], WARM_HOOKED: [], NEW: []}
    for number in range(options.rounds):
        home = work / f"new-{number}"
        runs[NEW].append(Machine(home, home / "root").run_hooked(command, url))
        runs[WARM_HOOKED].append(first.run_hooked(command))
        runs[WARM].append(first.run(command))
    return runs


def counts_of(runs):
    return [", ".join(str(run.report[name]) for run in runs if run.report) for name in COUNTS]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", type=Path, help="keep the caches in this new directory")
    parser.add_argument("--root", type=Path, help="the first machine's root, which may be warm already")
    parser.add_argument("--url", help="the remote; by default a temporary directory")
    options = parser.parse_args()
    with work_directory(options.work) as work:
        runs = measure(options, work)
    times = {name: median(run.seconds for run in own) for name, own in runs.items()}
    warm = min(times[WARM], times[WARM_HOOKED])
    rows = [
        [name, f"{times[name]:.1f} s", f"{times[name] / warm:.2f}", *counts_of(runs[name])] for name in runs
    ]
    print_table("The whole command", ["Machine", "Time", "Ratio", "Fetched", "Compiles", "Tunings"], rows)
    sys.exit(times[NEW] > MAX_RATIO * warm)


if __name__ == "__main__":
    main()

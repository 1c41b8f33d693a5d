"""Warm up a suite from cold on a GPU: `cachectl warmup` beside plain `pytest -n` and a serial re-tune.

    python benchmarks/warmup.py [--workers 8] [--rounds 2] [--logs DIR] [FILE...]

The two take turns to go first. Exits with 1 if cachectl's median is the slower one.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cachectl import Store
from cachectl.select import Selector

SUITE = Path(__file__).resolve().parent / "warmup_suite"
TUNINGS = Selector(kind=["tilelang-autotune", "triton-autotune"])
PYTEST_OPTIONS = ["-p", "no:cacheprovider"]


class Trial:
    """One cold warm-up, in a directory of its own."""

    def __init__(self, directory, files, workers, log):
        self.directory, self.files, self.workers, self.log = directory, files, str(workers), log
        self.store = Store(directory / "root")
        variables = os.environ | self.store.env() | {"WARMUP_COMPILE_LOG": str(directory / "compiles")}
        self.environment = {name: value for name, value in variables.items() if value is not None}

    def run(self, *arguments):
        started = time.perf_counter()
        command = [sys.executable, "-m", *arguments]
        options = {"cwd": self.directory, "env": self.environment, "stdout": subprocess.PIPE, "text": True}
        done = subprocess.run(command, stderr=self.log, **options)
        seconds = time.perf_counter() - started
        print(done.stdout, file=self.log, flush=True)
        if done.returncode:
            sys.exit(f"{done.stdout[-4000:]}\n{' '.join(command)} exited with {done.returncode}")
        return seconds, done.stdout

    def winners(self):
        return {entry.id: entry.config for entry in self.store.ls(TUNINGS)}

    def counts(self):
        compiles = (self.directory / "compiles").read_text().split()
        return {"compiles": len(compiles), "tunings": len(self.winners())}


def plain(trial):
    """The frameworks keep a stored winner, so the tunings are removed in between. That is not timed."""
    pytest = ["pytest", *trial.files, *PYTEST_OPTIONS]
    parallel, _ = trial.run(*pytest, "-n", trial.workers)
    contended = trial.winners()
    trial.store.prune(TUNINGS)
    serial, _ = trial.run(*pytest)
    changed = sum(config != contended.get(id) for id, config in trial.winners().items())
    return {"total": parallel + serial, "parallel": parallel, "serial": serial, "corrected": changed}


def cachectl(trial):
    arguments = ["warmup", *trial.files, "-n", trial.workers, "--json", "--", *PYTEST_OPTIONS]
    total, printed = trial.run("cachectl", *arguments)
    report = json.loads(printed)
    parallel, serial = report["phases"]
    if (
        serial["tests"]["failed"]
        or parallel["tests"]["failed"]
        or report["validated"] != len(trial.winners())
    ):
        sys.exit("tests failed, or not every tuning was validated; see --logs")
    return {"total": total, "parallel": parallel["seconds"], "serial": serial["seconds"]} | {
        "corrected": report["corrected"]
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", type=Path, default=sorted(SUITE.glob("bench_*.py")))
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--logs", type=Path, help="keep the output of the runs in this directory")
    parser.add_argument(
        "--prime", default="transpose or test_add", help="tests to run once, untimed, as for -k"
    )
    options = parser.parse_args()
    files = [str(file.resolve()) for file in options.files]
    # Whichever goes first would otherwise pay for reading the frameworks and compilers from a cold disk.
    with tempfile.TemporaryDirectory() as scratch, open(os.devnull, "w") as log:
        primer = ["--no-validate", "--", *PYTEST_OPTIONS, "-k", options.prime]
        Trial(Path(scratch), files, 1, log).run("cachectl", "warmup", *files, "-n", "2", *primer)

    totals = {plain: [], cachectl: []}
    print(f"{'':10}{'total':>9}{'parallel':>10}{'serial':>9}{'compiles':>10}{'tunings':>9}{'corrected':>11}")
    for number in range(options.rounds):
        for method in (cachectl, plain) if number % 2 == 0 else (plain, cachectl):
            log_path = options.logs / f"{method.__name__}.log" if options.logs else os.devnull
            with tempfile.TemporaryDirectory() as scratch, open(log_path, "a") as log:
                trial = Trial(Path(scratch), files, options.workers, log)
                row = method(trial) | trial.counts()
            totals[method].append(row["total"])
            line = "{total:7.1f} s{parallel:8.1f} s{serial:7.1f} s{compiles:10}{tunings:9}{corrected:11}"
            print(f"{method.__name__:10}{line.format(**row)}", flush=True)
    ratio = statistics.median(totals[cachectl]) / statistics.median(totals[plain])
    print(f"cachectl takes {ratio:.2f} of the time")
    return int(ratio > 1)


if __name__ == "__main__":
    sys.exit(main())

"""What any job takes from an empty cache under the hooks, beside the same job without them.

    python benchmarks/cold_start.py [--only ROW...] [--limit 0.25] [--comment-in DIR] [--work DIR] -- COMMAND...

If the command prints `first call: SECONDS`, as `first_calls.py` does, that time counts, which leaves the imports out.
Otherwise the whole command's does. Under `taskset -c 0` it measures one core. Exits 1 if a row misses its limit.

first    Mode `track` against no hooks. The limit is 1.05 for a job with no tuning or on one core.
winners  Mode `validate` races each side's winners against all candidates. This is the geometric mean of how far ours
         are behind the fastest, over how far theirs are. A winner that the plain run did not store counts as fastest.
comment  A line is put at the top of each kernel's file in DIR, and taken out again. The job must time nothing, and
         compile no more kernels than a warm start loads.
remote   A new machine that has only a remote must pass --strict.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import geometric_mean

from measuring import print_table, work_directory

from cachectl import Selector, Store
from cachectl.formats import KINDS
from cachectl.formats.spec import Role

ROWS = ("first", "winners", "comment", "remote")
MAX_OVERHEAD, MAX_WINNER_RATIO = 1.05, 1.03


class Machine:
    def __init__(self, home, command):
        self.home, self.command, self.store = home, command, Store(home / "root")

    def run(self, *hooked, **variables):
        """Its seconds. `hooked` are the options of `cachectl run`."""
        (self.home / "tmp").mkdir(parents=True, exist_ok=True)
        variables |= {"TMPDIR": str(self.home / "tmp"), "XDG_CACHE_HOME": str(self.home / "cache")}
        variables |= {name: path for name, path in self.store.locations.environment().items() if path}
        prefix = [sys.executable, "-m", "cachectl", "run", *hooked, "--"] if hooked else []
        started = time.perf_counter()
        done = subprocess.run(
            [*prefix, *self.command], env=os.environ | variables, capture_output=True, text=True
        )
        seconds = time.perf_counter() - started
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        seconds = sum(map(float, re.findall(r"(?m)^first call: ([\d.]+)$", done.stdout))) or seconds
        print(f"{self.home.name} {' '.join(hooked)}: {seconds:.2f} s", file=sys.stderr, flush=True)
        return seconds

    def behind_the_fastest(self):
        self.run("--mode", "validate", CACHECTL_NOISE="0")
        races = self.store.report()["validations"]
        return {
            json.dumps([race["module"], race["qualname"], race["arguments"]]): old / race["new"]["latency_ms"]
            for race in races
            if (old := race["old"]["latency_ms"])
        }


def first_row(ours, plain, limit):
    has_work_to_share = ours.store.report()["tunes"] and len(os.sched_getaffinity(0)) > 1
    limit = limit if has_work_to_share else MAX_OVERHEAD
    ratio = ours.cold_seconds / plain.cold_seconds
    return (
        "First call",
        f"{ours.cold_seconds:.1f} s of {plain.cold_seconds:.1f} s: {ratio:.3f}",
        limit,
        ratio <= limit,
    )


def winners_row(ours, plain):
    mine, theirs = ours.behind_the_fastest(), plain.behind_the_fastest()
    if not mine or mine.keys() != theirs.keys():
        sys.exit(f"cannot compare {len(mine)} winners with {len(theirs)}")
    ratio = geometric_mean(mine[name] / theirs[name] for name in mine)
    return f"{len(mine)} winners", f"{ratio:.3f}", MAX_WINNER_RATIO, ratio <= MAX_WINNER_RATIO


@contextmanager
def commented(files):
    before = {file: file.read_bytes() for file in files}
    try:
        for file, text in before.items():
            file.write_bytes(b"# a comment\n" + text)
        yield
    finally:
        for file, text in before.items():
            file.write_bytes(text)


def comment_row(ours, directory):
    used = ours.store.ls(Selector(used_by="cold"))
    files = {Path(entry.source.rpartition(":")[0]).resolve() for entry in used if entry.source}
    if not (files := [file for file in files if file.is_relative_to(directory.resolve())]):
        sys.exit(f"the job has used no kernel from {directory}")
    with commented(files):
        seconds = ours.run("--mode", "track")
    report, loaded = ours.store.report(), sum(KINDS[entry.kind].role == Role.KERNEL for entry in used)
    result = f"{report['tunes']} tunings, {report['compiles']} compiles, {seconds:.1f} s"
    return "After a comment", result, f"0 and {loaded}", not report["tunes"] and report["compiles"] <= loaded


def remote_row(ours, work):
    ours.store.push(str(work / "remote"), Selector(used_by="cold"))
    new = Machine(work / "new", ours.command)
    seconds = new.run("--strict", CACHECTL_REMOTE=str(work / "remote"))  # which exits if the check fails
    return (
        "New machine",
        f"passes, with {new.store.report()['fetched']} fetches in {seconds:.1f} s",
        "--strict",
        True,
    )


def measure(options, work):
    ours, plain = (Machine(work / name, options.command) for name in ("hooked", "plain"))
    ours.cold_seconds = ours.run("--mode", "track", CACHECTL_RUN="cold")
    if {"first", "winners"} & {*options.only}:
        plain.cold_seconds = plain.run(TRITON_CACHE_AUTOTUNING="1")
    if "first" in options.only:
        yield first_row(ours, plain, options.limit)
    if "remote" in options.only:
        yield remote_row(ours, work)
    if "comment" in options.only and options.comment_in:
        yield comment_row(ours, options.comment_in)
    if "winners" in options.only and ours.store.report("cold")["tunes"]:
        yield winners_row(ours, plain)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", nargs="+")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--limit", type=float, default=0.25, help="for the first call of a job that tunes")
    parser.add_argument("--comment-in", type=Path, help="a directory with kernels, whose files may be edited")
    parser.add_argument("--work", type=Path, help="keep the caches in this new directory")
    options = parser.parse_args()
    with work_directory(options.work) as work:
        rows = list(measure(options, work))
    cells = [
        [name, result, str(limit), "met" if is_met else "missed"] for name, result, limit, is_met in rows
    ]
    print_table("A cold start", ["Work", "Result", "Limit", "Verdict"], cells)
    sys.exit(not all(is_met for *_, is_met in rows))


if __name__ == "__main__":
    main()

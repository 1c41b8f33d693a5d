"""Time every command, through the command line and through `Store`, and a hooked start of each framework.

    python benchmarks/commands.py [--entries 100000] [--runs 1] [--real ROOT...] [--only WORD...] [--directory DIR]

Both are timed on a real cache and on a large one. The real one is an import of the roots given, by default of all
the fixtures. The large one is `scale.py`'s, and takes 7 GB in DIR at the full size. `--entries 0` leaves it out.

Each figure is a whole process, so those of `Store` include starting Python and importing cachectl. A baseline and the
two ways take turns, and the medians are compared. `--runs` is for work that reads or writes the whole large cache; the
rest runs three times. A hooked start is a warm job of `tests/workloads` on the stub GPU, beside the same job without
hooks. Those need the frameworks.

The goals are ratios on the large cache. They are those of `scale.py` for all work of the same kind: 1 to list and
choose, 1.5 to pack, 2 to unpack, and 3 to find that nothing has changed. Other work with an alternative has the
project's general goal of 0.5.
"""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

REPOSITORY = Path(__file__).absolute().parents[1]
sys.path.insert(0, str(REPOSITORY))

import caches  # noqa: E402
from measuring import CACHECTL, PYTHON, SETTLE_SECONDS, Usage, print_table, run  # noqa: E402

from cachectl import Store  # noqa: E402
from cachectl.cli.app import COMMANDS  # noqa: E402
from tests import workloads  # noqa: E402

QUICK_RUNS = 3
FRAMEWORKS = (*workloads.FRAMEWORKS, "inductor")
JOB = workloads.command("triton")
SUITE = "suite/bench_b_triton.py"

BASELINES = {
    "Python": f"{PYTHON} -c pass",
    "du": "du -s root",
    "sha256sum": "find root -type f -print0 | xargs -0 sha256sum",
    "tar": "tar -cf - root/* | zstd -3 -T0 > root.tar.zst",
    "tar -d": "zstd -dc root.tar.zst | tar -d --exclude .cachectl",
    "tar -x": "zstd -dc root.tar.zst | tar -x",
    "rm": "find root/* -mindepth 1 -maxdepth 1 ! -name .cachectl -exec rm -rf {} +",
    "the job": shlex.join(JOB),
    "pytest": f"{PYTHON} -m pytest {SUITE}",
}
INDEXED = f"sleep {SETTLE_SECONDS} && {CACHECTL} status"
EMPTIED = "rm -rf root"


class Work(NamedTuple):
    arguments: str  # `{kernel}` is the name of one kernel, here and in `call`
    call: str  # on `store`
    baseline: str
    goal: float | None = None
    remark: str = ""
    before: str = ""  # a shell command that is not timed

    @property
    def title(self) -> str:
        return f"`{self.arguments.split()[0]}`" + (f", {self.remark}" if self.remark else "")

    def commands(self, kernel: str) -> list[str]:
        """The baseline, the command line and `Store`."""
        program = f"from cachectl import Store; store = Store()\n{self.call.format(kernel=kernel)}"
        arguments = self.arguments.format(kernel=kernel)
        return [BASELINES[self.baseline], f"{CACHECTL} {arguments}", f"{PYTHON} -c {shlex.quote(program)}"]


class Cycle:
    """Work that can be repeated, one piece after the other. `before` runs once."""

    def __init__(self, *work: Work, is_quick: bool = False, before: str = "") -> None:
        self.work, self.is_quick, self.before = work, is_quick, before


def cycles() -> list[Cycle]:
    """Each leaves the root full, so that one copy of it is enough. `before` makes what `--only` may have skipped."""
    exported = f"test -e root.parquet || {CACHECTL} export -o root.parquet"
    pushed = f"test -e remote || {CACHECTL} push --all remote"
    push, pull = (
        ("push --all remote", "store.push('remote', take_all=True)"),
        ("pull remote", "store.pull('remote')"),
    )
    return [
        Cycle(Work("status", "store.status()", "du", 4, "first scan", "rm -rf $XDG_CACHE_HOME/cachectl")),
        Cycle(
            Work("status", "store.status()", "du", 0.5),
            Work("ls --json", "store.ls()", "du", 1),
            Work("show {kernel}", "store.show('{kernel}')", "du", 1),
            Work("env", "store.env()", "Python"),
            Work("lock -- true", "with store.lock(): pass", "Python"),
            is_quick=True,
        ),
        Cycle(Work("verify", "store.verify()", "sha256sum", 0.5)),
        Cycle(Work("export -o root.parquet", "store.export('root.parquet')", "tar", 1.5)),
        Cycle(Work("diff root.parquet", "store.diff('root.parquet')", "tar -d", 0.5), before=exported),
        Cycle(Work(*push, "tar", 1.5, before="rm -rf remote"), Work(*push, "du", 3, "nothing new")),
        Cycle(Work(*pull, "du", 3, "nothing new"), before=pushed),
        Cycle(
            Work("snapshot", "store.snapshot()", "tar", 1.5, before="rm -rf root/.cachectl"),
            Work("snapshot", "store.snapshot()", "du", 3, "nothing new"),
        ),
        Cycle(
            Work("invalidate --yes {kernel}", "store.invalidate('{kernel}')", "du", 1, "one kernel"),
            Work("undo --yes", "store.undo()", "du", 1, "of that"),
            Work("log", "store.log()", "Python"),
            Work("prune --dry-run", "store.prune(dry_run=True)", "du", 1, "dry run"),
            is_quick=True,
        ),
        Cycle(
            Work("prune --yes --max-size 0", "store.prune(max_size=0)", "rm", 0.5, "everything", INDEXED),
            Work("restore --yes all", "store.restore('all')", "tar -x", 2),
            before=f"{CACHECTL} snapshot all",
        ),
        Cycle(
            Work("import root.parquet", "store.import_('root.parquet')", "tar -x", 2, before=EMPTIED),
            before=exported,
        ),
        Cycle(Work(*pull, "tar -x", 2, before=EMPTIED), before=pushed),
        Cycle(
            Work("seed root.parquet", "store.seed('root.parquet')", "tar -x", 2, before=EMPTIED),
            before=exported,
        ),
        Cycle(
            Work(f"run -- {shlex.join(JOB)}", f"store.run({JOB})", "the job"),
            Work("report", "store.report()", "Python"),
            Work("stats", "store.stats()", "Python"),
            is_quick=True,
            before=f"{CACHECTL} run -- {shlex.join(JOB)} && {INDEXED}",
        ),
        Cycle(
            Work(f"warmup {SUITE} -n 1", f"store.warm_up('{SUITE}', workers=1)", "pytest", remark="warm"),
            before=f"{CACHECTL} warmup {SUITE} -n 1 && {INDEXED}",
        ),
    ]


def measure_cycle(cycle: Cycle, kernel: str, runs: int) -> list[list[str]]:
    usages: dict[Work, list[list[Usage]]] = {work: [[], [], []] for work in cycle.work}
    run(cycle.before)
    for _ in range(runs):
        for way in range(3):
            for work in cycle.work:
                run(work.before)
                usages[work][way].append(run(work.commands(kernel)[way]))
    return [cells_of(work, *each) for work, each in usages.items()]


def cells_of(work: Work, baseline: list[Usage], *ways: list[Usage]) -> list[str]:
    theirs = median(usage.seconds for usage in baseline)
    cells = [work.title, work.baseline, f"{theirs:.3f} s", str(work.goal or "")]
    for usages in ways:
        ours, megabytes = median(each.seconds for each in usages), max(each.largest_mb for each in usages)
        cells += [f"{ours:.2f} s", f"{ours / theirs:.2f}", f"{megabytes} MB"]
    print(*cells, f"load {os.getloadavg()[0]:.1f}", sep=" | ", file=sys.stderr)
    return cells


def measure_start(framework: str) -> list[str]:
    plain = shlex.join(workloads.command(framework))
    hooked = f"CACHECTL_MODE=track {plain}"
    run(hooked)  # it compiles
    pairs = [(run(plain).seconds, run(hooked).seconds) for _ in range(QUICK_RUNS)]
    return [
        framework,
        *(f"{median(times):.2f} s" for times in zip(*pairs, strict=True)),
        f"{median(on / off for off, on in pairs):.2f}",
    ]


def measure(title: str, kernel: str, runs: int, only: list[str]) -> None:
    """On `root` in the working directory."""
    shutil.copytree(REPOSITORY / "tests/warmup/suite", "suite")
    os.rename("suite/fixtures.py", "suite/conftest.py")
    run(f"{BASELINES['tar']} && {INDEXED}")
    rows = []
    for cycle in cycles():
        if not only or any(work.arguments.split()[0] in only for work in cycle.work):
            rows += measure_cycle(cycle, kernel, QUICK_RUNS if cycle.is_quick else runs)
    ways = [cell for way in ("Command line", "`Store`") for cell in (way, "Ratio", "Largest process")]
    print_table(title, ["Work", "Baseline", "Its time", "Goal", *ways], rows)
    starts = [measure_start(name) for name in FRAMEWORKS if not only or name in only]
    print_table(f"A warm job, {title}", ["Framework", "Without hooks", "Hooked", "Ratio"], starts)


def measure_real(roots: list[Path], only: list[str]) -> None:
    real = caches.real_caches(Path("real"))
    fixtures = [*(real / name for name in ("gpu", "gpu-nested", "deepgemm")), *sorted(real.glob("history/*"))]
    run(f"{CACHECTL} import --all {shlex.join(map(str, roots or fixtures))}")
    entries = Store().ls()
    title = f"{len(entries):,} real entries, {sum(entry.size for entry in entries) / 1e6:,.0f} MB"
    kernel = min(entry.name for entry in entries if entry.name and entry.kind.endswith("-kernel"))
    measure(title, kernel, QUICK_RUNS, only)


def measure_large(entries: int, runs: int, only: list[str]) -> None:
    builder = caches.Builder(caches.real_caches(Path("real")))
    for number in range(entries):  # a child's peak memory starts at this process's, so keep no list of paths
        builder.add(Path("root"), range(number, number + 1))
    measure(f"{entries:,} entries", "kernel_1", runs, only)


@contextmanager
def in_new_directory(parent: str | None) -> Iterator[None]:
    """The frameworks and cachectl use `root` there."""
    start = os.getcwd()
    with tempfile.TemporaryDirectory(dir=parent) as directory:
        os.chdir(directory)
        settings = {"PYTHONDONTWRITEBYTECODE": None, "WORKLOADS": workloads.DIRECTORY}
        variables = workloads.environment("root", env=settings)
        os.environ.clear()
        os.environ.update(variables)
        yield
        os.chdir(start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--entries", type=int, default=100_000)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--real", nargs="*", type=Path, default=[], help="roots for the real cache")
    parser.add_argument("--only", nargs="*", default=[], choices=[*COMMANDS, *FRAMEWORKS], metavar="WORD")
    parser.add_argument("--skip-real", action="store_true", help="measure only the large cache")
    parser.add_argument("--directory", help="where to build the caches")
    options = parser.parse_args()
    timed = {work.arguments.split()[0] for cycle in cycles() for work in cycle.work}
    if untimed := set(COMMANDS) - timed:
        sys.exit(f"add {', '.join(sorted(untimed))} to this benchmark")
    roots = [root.absolute() for root in options.real]
    if not options.skip_real:
        with in_new_directory(options.directory):
            measure_real(roots, options.only)
    if options.entries:
        with in_new_directory(options.directory):
            measure_large(options.entries, options.runs, options.only)


if __name__ == "__main__":
    main()

"""Time cachectl beside du, tar and zstd on large caches, and print the tables of docs/performance.md.

    python benchmarks/scale.py [--entries 100000] [--runs 5] [--directory DIR] [--real CACHE...]

Commands run as whole processes, each in turn with its baseline, and the medians are compared.
At the full size it takes about 40 minutes on two cores, and 25 GB of disk.
"""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import caches

PYTHON = shlex.quote(sys.executable)
CACHECTL = shlex.quote(str(Path(sys.executable).with_name("cachectl")))
DU, TAR = "du -s root", "tar -cf - root | zstd -3 -T0 > root.tar.zst"
SETTLE_SECONDS = 2.1  # the index and snapshots trust nothing younger


class Row(NamedTuple):
    seconds: float
    baseline: float
    megabytes: int
    runs: int


def run(command: str) -> tuple[float, int]:
    """Seconds, and the peak memory of the largest process in megabytes."""
    started = time.perf_counter()
    child = subprocess.Popen(command, shell=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    errors = child.stderr.read()
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{command} failed: {errors.decode()}")
    return time.perf_counter() - started, usage.ru_maxrss * 1024 // 10**6


def compare(arguments: str, baseline: str, runs: int, before: Callable[[], object] = lambda: None) -> Row:
    ours, theirs = [], []
    for _ in range(runs):
        before()
        theirs.append(run(baseline)[0])
        ours.append(run(f"{CACHECTL} {arguments}"))
    seconds, megabytes = zip(*ours, strict=True)
    row = Row(statistics.median(seconds), statistics.median(theirs), max(megabytes), runs)
    print(f"{arguments}: {row}", file=sys.stderr)
    return row


def read_everything() -> None:
    """So that neither side pays for the disk."""
    run("tar -cf - root | cat")


def remove(*paths: str) -> None:
    run(f"rm -rf {' '.join(paths)}")


def listings(builder: caches.Builder, entries: int, runs: int) -> dict[str, Row]:
    read_everything()
    time.sleep(SETTLE_SECONDS)
    rows = {"first scan, no index": compare("status", DU, runs, lambda: remove("index"))}
    rows["`status`"] = compare("status", DU, runs)
    rows["`ls --json`"] = compare("ls --json", DU, runs)
    added = builder.add(Path("root"), range(10**7, 10**7 + entries // 100))
    rows["`status`, 1% changed"] = compare("status", DU, runs)  # too few to make it rewrite the index
    rows["`ls --json`, 1% changed"] = compare("ls --json", DU, runs)
    for path in added:
        shutil.rmtree(path)
    run(f"{CACHECTL} invalidate kernel_7")
    rows["`invalidate` of one kernel"] = compare(
        "invalidate kernel_7", DU, runs, lambda: run(f"{CACHECTL} undo")
    )
    run(f"{CACHECTL} undo")
    time.sleep(SETTLE_SECONDS)
    rows["first `snapshot`"] = compare("snapshot", TAR, 1, read_everything)
    rows["`snapshot`, unchanged"] = compare("snapshot", DU, runs)
    remove("root/.cachectl", "root/*/.cachectl")
    return rows


def transfers(runs: int) -> dict[str, Row]:
    rows = {
        "`export`": compare(
            "export -o root.parquet", TAR, runs, lambda: (read_everything(), run(f"{CACHECTL} status"))
        )
    }
    untar = "mkdir untarred && zstd -dc root.tar.zst | tar -x -C untarred"
    rows["`import`"] = compare(
        "import root.parquet --root new", untar, runs, lambda: run("rm -rf new untarred; sync")
    )
    return rows


def after_import(runs: int) -> dict[str, Row]:
    """Every entry of an imported or hooked cache has observed facts, which a listing has to read too."""
    run(f"{CACHECTL} status --root new")
    return {"`ls --json`, facts on every entry": compare("ls --json --root new", "du -s new", runs)}


def database(real: Path, runs: int) -> dict[str, Row]:
    caches.add_timings(Path("rows"), real, 1_000_000)
    time.sleep(SETTLE_SECONDS)
    tar, kernel = "tar -cf - rows | zstd -3 -T0 > rows.tar.zst", "mm7_kernel_general_host_tma"
    return {
        "first scan": compare("status --root rows", tar, runs, lambda: remove("index")),
        "`status`": compare("status --root rows", tar, runs),
        "`export`": compare("export --root rows -o rows.parquet", tar, 1),
        "`import`": compare("import rows.parquet --root new-rows", tar, 1),
        "`invalidate` of one kernel": compare(f"invalidate {kernel} --root rows", tar, 1),
    }


def system_calls(entries: int) -> list[list[str]]:
    def count(command: str) -> float:
        run(f"strace -f -c -e trace=%file,%desc -o calls sh -c {shlex.quote(command)}")
        return int(Path("calls").read_text().splitlines()[-1].split()[3])

    remove("index", "new")
    idle = count(f"{CACHECTL} status --root nothing")
    rows = [["`du -s`", count(DU)], ["`tar -c`", count("tar -cf root.tar root")]]
    for title, arguments in (
        ("first scan", "status"),
        ("`status`, `ls`", "status"),
        ("`export`", "export -o root.parquet"),
        ("`import`", "import root.parquet --root new"),
    ):
        rows.append([title, count(f"{CACHECTL} {arguments}") - idle])
    return [[title, f"{calls / entries:.1f}"] for title, calls in rows]


def bundle_sizes(roots: list[Path]) -> list[list[str]]:
    rows = []
    for root in roots:
        quoted = shlex.quote(str(root))
        run(
            f"{CACHECTL} export --root {quoted} -o real.parquet && tar -cf - -C {quoted} . | zstd -3 > real.tar.zst"
        )
        size = sum(file.stat().st_size for file in root.rglob("*") if file.is_file())
        ours, theirs = os.path.getsize("real.parquet"), os.path.getsize("real.tar.zst")
        rows.append([root.name, *(f"{n / 1e6:.2f} MB" for n in (size, ours, theirs)), f"{ours / theirs:.2f}"])
    return rows


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    print(f"\n## {title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(row)} |", flush=True)


def print_timings(title: str, rows: dict[str, Row], smaller: dict[str, Row] | None = None) -> None:
    cells = [
        [
            work + (" (one run)" if row.runs == 1 else ""),
            f"{row.seconds:.2f} s",
            f"{row.baseline:.2f} s",
            f"{row.seconds / row.baseline:.2f}",
            f"{row.megabytes} MB",
            f"{row.seconds / smaller[work].seconds:.1f}" if smaller and work in smaller else "",
        ]
        for work, row in rows.items()
    ]
    print_table(title, ["Work", "cachectl", "Baseline", "Ratio", "Memory", "Growth"], cells)


def measure(entries: int, runs: int, more_real: list[Path]) -> None:
    real, tenth = caches.real_caches(Path("real")), entries // 10
    builder = caches.Builder(real)
    for release in real.glob("history/tilelang-*"):
        shutil.copytree(release, "tilelang-releases", dirs_exist_ok=True)
    sizes = bundle_sizes([*more_real, Path("tilelang-releases"), real / "gpu"])
    print_table("Bundle size", ["Cache", "Size", "Bundle", "tar and zstd", "Ratio"], sizes)
    print_timings("Start-up", {"`--version`": compare("--version", f"{PYTHON} -c 'import typer'", runs)})
    print_timings("A million timing rows", database(real, runs))

    builder.add(Path("root"), range(tenth))
    small = listings(builder, tenth, runs) | transfers(1) | after_import(runs)
    print_timings(f"{tenth:,} entries", small)
    if shutil.which("strace"):
        print_table("System calls", ["Work", "Calls per entry"], system_calls(tenth))
    builder.add(Path("root"), range(tenth, 2 * tenth))
    print_timings(f"{2 * tenth:,} entries", transfers(runs))
    builder.add(Path("root"), range(2 * tenth, entries))
    print_timings(
        f"{entries:,} entries", listings(builder, entries, runs) | transfers(1) | after_import(runs), small
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--entries", type=int, default=100_000)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--directory", help="where to build the caches")
    parser.add_argument(
        "--real", nargs="*", default=[], type=Path, help="more real roots for the bundle size"
    )
    options = parser.parse_args()
    more_real = [root.absolute() for root in options.real]
    with tempfile.TemporaryDirectory(dir=options.directory) as directory:
        os.chdir(directory)
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its byte code
        os.environ.update(CACHECTL_ROOT=f"{os.getcwd()}/root", XDG_CACHE_HOME=f"{os.getcwd()}/index")
        measure(options.entries, options.runs, more_real)


if __name__ == "__main__":
    main()

"""Time cachectl beside du, tar and zstd on large caches, for docs/performance.md.

    python benchmarks/scale.py [--entries 100000] [--runs 5] [--directory DIR] [--real CACHE...]

Commands run as whole processes, each in turn with its baseline, and the medians are compared.
At the full size it takes 15 GB in DIR, and on two cores half an hour in /dev/shm; far longer on a disk.

The caches hold the fixtures' real entries under new keys: 80% Triton and 20% tilelang, with 7 files and 51 kB per
entry. Copies compress too well, so a bundle's size is judged on real caches. A container's memory limit applies to all
processes together, which are sampled with shared pages counted once.

The goals, as ratios to the baseline: `status` 0.5, `ls --json` and `invalidate` 1, an unchanged `snapshot` 3, a first
scan 4, `export` 1.5, `import` 2, and a bundle's size 0.6. Ten times the entries may take 12 times as long, and
100,000 entries 500 MB.
"""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import tempfile
import time
from pathlib import Path

import caches
from measuring import CACHECTL, PYTHON, SETTLE_SECONDS, Row, compare, print_table, print_timings, run

DU, TAR = "du -s root", "tar -cf - root | zstd -3 -T0 > root.tar.zst"
UNTAR = "mkdir untarred && zstd -dc root.tar.zst | tar -x -C untarred"
# The first has no index, and each needs what the ones before it leave.
# They run on an imported root, where every entry has facts.
MEMORY_COMMANDS = (
    "status",
    "ls --json",
    "verify",
    "export -o again.parquet",
    "seed root.parquet",
    "diff root.parquet",
    "snapshot all",
    "push remote",
    "invalidate --yes '*'",
    "restore all --yes",
    "prune --max-size 0 --yes",
    "pull remote",
)


def remove(*paths: str) -> None:
    run(f"rm -rf {' '.join(paths)}")


def listings(builder: caches.Builder, entries: int, runs: int) -> dict[str, Row]:
    run("tar -cf - root | cat")  # into the page cache, as far as it fits
    time.sleep(SETTLE_SECONDS)
    rows = {"first scan, no index": compare("status", DU, runs, lambda: remove("index"))}
    rows["`status`"] = compare("status", DU, runs)
    rows["`ls --json`"] = compare("ls --json", DU, runs)
    added = builder.add(Path("root"), range(10**7, 10**7 + entries // 100))
    rows["`status`, 1% changed"] = compare("status", DU, runs)  # too few to make it rewrite the index
    rows["`ls --json`, 1% changed"] = compare("ls --json", DU, runs)
    for path in added:
        shutil.rmtree(path)
    rows["`invalidate` of one kernel"] = compare("invalidate kernel_{run}", DU, runs)
    for _ in range(runs):
        run(f"{CACHECTL} undo")
    time.sleep(SETTLE_SECONDS)
    rows["first `snapshot`"] = compare("snapshot", TAR, 1)
    rows["`snapshot`, unchanged"] = compare("snapshot", DU, runs)
    remove("root/.cachectl", "root/*/.cachectl")
    return rows


def transfers(runs: int) -> dict[str, Row]:
    run(f"{CACHECTL} status")
    return {
        "`export`": compare("export -o root.parquet", TAR, runs),
        "`import`": compare(
            "import root.parquet --root new", UNTAR, runs, lambda: run("rm -rf new untarred; sync")
        ),
    }


def after_import(runs: int) -> dict[str, Row]:
    """Every entry of an imported or hooked cache has observed facts, which a listing has to read too."""
    run(f"{CACHECTL} status --root new")
    return {"`ls --json`, facts on every entry": compare("ls --json --root new", "du -s new", runs)}


def memory() -> list[list[str]]:
    usages = [(each, run(f"{CACHECTL} {each} --root new", sample_memory=True)) for each in MEMORY_COMMANDS]
    return [[f"`{each}`", f"{used.largest_mb} MB", f"{used.together_mb} MB"] for each, used in usages]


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
    small = listings(builder, tenth, runs) | transfers(runs) | after_import(runs)
    print_timings(f"{tenth:,} entries", small)
    if shutil.which("strace"):
        print_table("System calls", ["Work", "Calls per entry"], system_calls(tenth))
    builder.add(Path("root"), range(tenth, 2 * tenth))
    print_timings(f"{2 * tenth:,} entries", transfers(runs))
    remove("new")
    builder.add(Path("root"), range(2 * tenth, entries))
    print_timings(
        f"{entries:,} entries", listings(builder, entries, runs) | transfers(runs) | after_import(runs), small
    )
    remove("root", "index")
    print_table(f"Memory at {entries:,} entries", ["Command", "Largest process", "All processes"], memory())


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

"""Time two pieces of cachectl's own code against the library calls that could replace them.

    python benchmarks/alternatives.py [--entries 100000] [--runs 5] [--directory DIR]

Each piece is worth keeping only while it saves a quarter of its command's time.

The Parquet joiner is close to that limit, so measure it again after a change to `export`.
"""

import argparse
import json
import os
import shlex
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

SCRIPT = f"{shlex.quote(sys.executable)} {shlex.quote(os.path.abspath(__file__))}"


def use_json_module():
    """In place of `reports/entry_json.py`."""
    from cachectl.reports import entry_json

    encode = json.JSONEncoder(allow_nan=False, check_circular=False).encode
    entry_json.entry_json = lambda entry: encode(entry.to_json())


def use_one_parquet_writer():
    """In place of `bundle/parquet_footer.py`. The workers still read and check, and send Arrow tables."""
    from cachectl.bundle import arrow, layout, writer

    def pack(batch):
        sink, table = arrow.load().BufferOutputStream(), writer._table(batch)
        with arrow.load("ipc").new_stream(sink, table.schema) as stream:
            stream.write_table(table)
        return bytes(sink.getvalue())

    def write_packed(path, parts):
        schema = layout.schema(True, False)
        tables = (arrow.load("ipc").open_stream(part).read_all() for part in parts)
        Path(path).write_bytes(writer.encoded(tables, schema, writer._LEVEL))

    writer.pack, writer.write_packed = pack, write_packed


ALTERNATIVES = {"ls --json": use_json_module, "export -o root.parquet": use_one_parquet_writer}


def run_command(command, variant):
    from cachectl.cli import main

    if variant == "library":
        ALTERNATIVES[command]()
    sys.argv[1:] = command.split()
    sys.exit(main())


def measure(entries, runs):
    import caches
    from measuring import SETTLE_SECONDS, print_table, run

    caches.Builder(caches.real_caches(Path("real"))).add(Path("root"), range(entries))
    time.sleep(SETTLE_SECONDS)
    rows = []
    for command in ALTERNATIVES:
        lines = [f"{SCRIPT} --child '{command}' {variant}" for variant in ("own", "library")]
        turns = [[run(line).seconds for line in lines] for _ in range(runs + 1)][1:]  # the first warms up
        own, library = map(median, zip(*turns, strict=True))
        rows.append([f"`{command}`", f"{own:.2f} s", f"{library:.2f} s", f"{1 - own / library:.0%}"])
    title = f"{entries:,} entries, {len(os.sched_getaffinity(0))} cores"
    print_table(title, ["Command", "Own code", "Library", "Saved"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--entries", type=int, default=100_000)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--directory", help="where to build the cache")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        run_command(*options.child)
    with tempfile.TemporaryDirectory(dir=options.directory) as directory:
        os.chdir(directory)
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its byte code
        os.environ.update(CACHECTL_ROOT=f"{directory}/root", XDG_CACHE_HOME=f"{directory}/index")
        measure(options.entries, options.runs)


if __name__ == "__main__":
    main()

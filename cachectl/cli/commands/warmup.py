"""`cachectl warmup`."""

import sys
from contextlib import ExitStack
from typing import Any

import typer

from cachectl.api import Store
from cachectl.cli.options import JSON, argument, flag, option
from cachectl.reports import terminal
from cachectl.reports.warmup import ProgressBar, ProgressLog, print_advice, print_result

_AFTER_DASHES = "cachectl.after_dashes"


class _KeepsDashes(typer.core.TyperCommand):
    """Click drops `--`, but this command needs it to separate the paths from pytest's arguments."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta[_AFTER_DASHES] = args[end + 1 :]
        return super().parse_args(ctx, args[:end])


def warmup(
    ctx: typer.Context,
    store: Store,
    paths: list[str] | None = argument("PATH", "Test files, node ids or directories, as for pytest."),
    shard: int = option("--shard N", "Which shard to run, from 0.", default=0, min=0, show_default=False),
    total_shards: int = option(
        "--total-shards N", "How many shards there are.", default=1, min=1, show_default=False
    ),
    workers: int | None = option(
        "-n --num-pytest-workers N", "pytest workers (default: one per core, up to 16).", min=1
    ),
    max_workers: int | None = option(
        "--max-workers N", "Threads per tuning (default: one per core, up to 64).", min=1
    ),
    no_validate: bool = flag("--no-validate", "Keep the tuners' own choices, timed on a busy GPU."),
    revalidate: bool = flag("--revalidate", "Sweep validated and shortlisted tunings again, in full."),
    from_state: str | None = option(
        "--from STATE", "Time only the candidates that were best in this earlier state."
    ),
    top: int | None = option("--top N", "How many candidates --from takes (default: 3).", min=1),
    record: bool = flag("--record", "Also record the winners, for replay."),
    baselines: bool = flag("--baselines", "Also run the benchmarks' baselines, and so warm their kernels."),
    bundle: str | None = option("-o --output FILE", "Export the caches to this bundle."),
    as_json: bool = JSON,
) -> None:
    """Compile a test suite's kernels in parallel, and validate the winners.

    A directory with bench_*.py files stands for those. pytest collects any other, or without a PATH the
    whole project. Arguments after `--` are passed to pytest, or without a PATH may be a command to run instead.
    Run it again to resume: what is compiled or validated is not done twice.

    \b
    Examples:
      cachectl warmup tests
      cachectl warmup benchmarks -n 8 -o kernel-cache.parquet
      cachectl warmup benchmarks --from kernel-cache.parquet
      cachectl warmup benchmarks --shard 1 --total-shards 4 -- -k gemm
      cachectl warmup -- python serve.py --one-request
    """

    with ExitStack() as stack:
        display = ProgressBar(stack) if sys.stderr.isatty() else ProgressLog()
        # Capture the children's output to print it above the progress bar, or with --json to keep it off
        # stdout.
        reads_lines = as_json or (sys.stderr.isatty() and sys.stdout.isatty())
        try:
            outcome = store.warm_up(
                paths or (),
                ctx.meta[_AFTER_DASHES],
                shard=shard,
                total_shards=total_shards,
                workers=workers,
                max_workers=max_workers,
                validate=not no_validate,
                revalidate=revalidate,
                record=record,
                baselines=baselines,
                from_state=from_state,
                top=top,
                output=bundle,
                on_progress=display.show,
                on_line=display.print if reads_lines else None,
            )
        except KeyboardInterrupt:
            stack.close()
            terminal.note("interrupted; what is finished is kept, and the same command resumes")
            raise
    terminal.print_result(outcome, as_json, print_result)
    print_advice(outcome)
    raise typer.Exit(outcome.exit_code)


warmup.command_class = _KeepsDashes  # type: ignore[attr-defined]

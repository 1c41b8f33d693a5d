"""`cachectl warmup`."""

import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cachectl.api import Store
from cachectl.cli import output
from cachectl.cli.options import Json
from cachectl.units import count, format_config, format_latency, format_size

if TYPE_CHECKING:
    from cachectl.warmup.runner import Outcome, Phase

_AFTER_DASHES = "cachectl.after_dashes"
_LOG_EVERY_SECONDS = 30


class _KeepsDashes(typer.core.TyperCommand):
    """Click drops `--`, but here it parts the paths from pytest's arguments."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta[_AFTER_DASHES] = args[end + 1 :]
        return super().parse_args(ctx, args[:end])


def _number(*flags: str, least: int, help: str) -> Any:
    return typer.Option(*flags, metavar="N", min=least, help=help, show_default=False)


def warmup(
    ctx: typer.Context,
    store: Store,
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="PATH", help="Directories with bench_*.py files, or files."),
    ] = None,
    shard: Annotated[int, _number("--shard", least=0, help="Which shard to run, from 0.")] = 0,
    total_shards: Annotated[int, _number("--total-shards", least=1, help="How many shards there are.")] = 1,
    workers: Annotated[
        int | None,
        _number("-n", "--num-pytest-workers", least=1, help="pytest workers: 16, or the cores if fewer."),
    ] = None,
    max_workers: Annotated[
        int | None, _number("--max-workers", least=1, help="Threads per tuning: 64, or the cores if fewer.")
    ] = None,
    no_validate: Annotated[bool, typer.Option("--no-validate", help="Skip the serial phase.")] = False,
    revalidate: Annotated[
        bool, typer.Option("--revalidate", help="Also measure tunings that were validated before.")
    ] = False,
    bundle: Annotated[
        str | None, typer.Option("-o", "--output", metavar="FILE", help="Export the caches to this bundle.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Compile a suite in parallel, then validate its winners.

    Arguments after `--` go to pytest. Without a PATH, they are the command to run instead of it.
    Run it again to resume: what is compiled or validated is not done twice.

    \b
    Examples:
      cachectl warmup benchmarks -n 8 -o kernel-cache.parquet
      cachectl warmup benchmarks --shard 1 --total-shards 4 -- -k gemm
      cachectl warmup -- python serve.py --one-request
    """
    from cachectl.warmup.runner import warm_up

    with ExitStack() as stack:
        display = _Bar(stack) if sys.stderr.isatty() else _Log()
        # On a terminal the children's lines must pass the bar. With --json, stdout is not theirs.
        reads_lines = as_json or (sys.stderr.isatty() and sys.stdout.isatty())
        try:
            outcome = warm_up(
                store,
                paths or (),
                ctx.meta[_AFTER_DASHES],
                shard=shard,
                total_shards=total_shards,
                workers=workers,
                max_workers=max_workers,
                validate=not no_validate,
                revalidate=revalidate,
                output=bundle,
                on_progress=display.show,
                on_line=display.print if reads_lines else None,
            )
        except KeyboardInterrupt:
            stack.close()
            output.note("interrupted; what is finished is kept, and the same command resumes")
            raise
    if as_json:
        output.print_json(outcome.to_json())
    else:
        _print_outcome(outcome)
    _advise(outcome)
    raise typer.Exit(outcome.exit_code)


warmup.command_class = _KeepsDashes  # type: ignore[attr-defined]


def _title(phase: "Phase") -> str:
    if phase.mode == "validate":
        return "Phase 2, validating serially"
    return "Phase 1, compiling" + (f" with {count(phase.workers, 'worker')}" if phase.workers else "")


def _counts(phase: "Phase") -> str:
    words = [f"{phase.tests.done}/{phase.tests.total} tests"] if phase.tests else []
    words += [f"{phase.compiles} compiled", f"{phase.tunes} tuned"]
    return ", ".join(words + [f"{phase.validated} validated"] * (phase.mode == "validate"))


class _Log:
    """Progress for a CI log: a line as a phase starts, and now and then."""

    def __init__(self) -> None:
        self._shown: Phase | None = None

    def print(self, line: str) -> None:
        output.log(line)

    def show(self, phase: "Phase") -> None:
        if self._shown is None or self._shown.mode != phase.mode:
            self.print(_title(phase))
        elif phase.seconds - self._shown.seconds >= _LOG_EVERY_SECONDS:
            self.print(f"cachectl: {_counts(phase)} after {phase.seconds:.0f} s")
        else:
            return
        self._shown = phase


class _Bar:
    """Progress for a terminal, kept below the children's output."""

    def __init__(self, stack: ExitStack) -> None:
        from rich import progress
        from rich.console import Console

        columns = (
            progress.BarColumn(16),
            progress.TextColumn("{task.description}"),
            progress.TimeElapsedColumn(),
        )
        self._bar = progress.Progress(*columns, console=Console(stderr=True), transient=True)
        self._task: Any = None
        stack.callback(self._bar.stop)

    def print(self, line: str) -> None:
        self._bar.console.out(
            line.rstrip("\r").rpartition("\r")[2], highlight=False
        )  # of tqdm, its last state

    def show(self, phase: "Phase") -> None:
        if self._task is None:
            self.print(_title(phase))
            self._task = self._bar.add_task("", total=None)
            self._bar.start()
        total, done = (phase.tests.total, phase.tests.done) if phase.tests else (None, 0)
        self._bar.update(self._task, description=_counts(phase), total=total, completed=done)
        if phase.exit_code is not None:
            self._bar.stop()
            self._bar.remove_task(self._task)
            self._task = None


def _print_outcome(outcome: "Outcome") -> None:
    report = outcome.report
    if not outcome.phases:
        output.say("This shard has no files, so there is nothing to warm up.")
    else:
        output.say()
        output.table(
            [(_title(p).partition(",")[0], f"{p.seconds:.0f} s", _counts(p)) for p in outcome.phases],
            right=(1,),
        )
        output.say(
            f"Compiled {report['compiles']:,}, tuned {report['tunes']}, "
            f"validated {report['validated']}, corrected {count(report['corrected'], 'winner')}.",
            "bold",
        )
    for change in report["validations"]:
        if change["corrected"]:
            output.say(f"{change['name']}({change['arguments'] or ''})", indent=2)
            for word, side in (("was", change["old"]), ("now", change["new"])):
                output.say(
                    f"{word} {format_config(side['config'])} at {format_latency(side['latency_ms'])}",
                    indent=4,
                )
    if bundle := outcome.bundle:
        output.say(
            f"Exported {count(bundle.entries, 'entry')} to {bundle.path}: {format_size(bundle.file_size)}."
        )


def _advise(outcome: "Outcome") -> None:
    if not outcome.phases:
        return
    last, report = outcome.phases[-1], outcome.report
    for warning in report["warnings"]:
        output.note(warning)
    if outcome.did_nothing:
        output.error("no test passed and nothing was cached; fix the cause above, and run this again")
        return
    if last.tests and last.tests.failed:
        output.note(
            f"{count(last.tests.failed, 'test')} failed; kernels that they did not reach are still cold"
        )
    if unsaved := {(m["name"], m["arguments"]) for m in report["misses"] if m["reason"] == "not cacheable"}:
        output.note(
            f"the frameworks do not save {len(unsaved)} of these, so every run does them again; "
            "`cachectl report` says why, and record and replay pins them"
        )
    if outcome.bundle and outcome.bundle.damaged:
        output.note(f"left out {count(len(outcome.bundle.damaged), 'damaged entry')}; see `cachectl verify`")
    if outcome.exit_code:
        what = "pytest" if outcome.files else "the command"
        output.error(
            f"{what} exited with {outcome.exit_code}; fix the cause above, and run this again to resume"
        )
    elif not report["processes"]:
        output.note(
            "no process ran with the hooks on; install cachectl into the Python that the command uses"
        )
    elif outcome.bundle and not outcome.bundle.entries:
        output.note("the bundle is empty, since nothing was compiled or tuned into these caches")

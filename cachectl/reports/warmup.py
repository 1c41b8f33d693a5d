"""A warm-up's progress, what it did, and what to do about its failures."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from cachectl.formats import KINDS
from cachectl.reports import terminal
from cachectl.reports.runs import not_quiet
from cachectl.util.units import count, format_config, format_latency, format_size
from cachectl.warmup.phases import Phase, WarmUpResult

_LOG_EVERY_SECONDS = 30
_NO_TESTS = 5  # an exit code of pytest


def print_result(outcome: WarmUpResult) -> None:
    report = outcome.report
    if not outcome.phases:
        terminal.say("This shard has no files, so there is nothing to warm up.")
    else:
        terminal.say()
        terminal.table(
            [(title_of(p).partition(",")[0], f"{p.seconds:.0f} s", counts_of(p)) for p in outcome.phases],
            right=(1,),
        )
        shortlisted = f" ({report['shortlisted']} from shortlists)" if report["shortlisted"] else ""
        terminal.say(
            f"Compiled {report['compiles']:,}, tuned {report['tunes']}{shortlisted}, "
            f"validated {report['validated']}{not_quiet(report)}, corrected {count(report['corrected'], 'winner')}.",
            "bold",
        )
    if skipped := outcome.skipped_baselines:
        terminal.say(
            f"Skipped {count(skipped, 'baseline')}, whose kernels stay cold; --baselines includes them."
        )
    for change in report["validations"]:
        if change["corrected"]:
            terminal.say(f"{change['name']}({change['arguments'] or ''})", indent=2)
            for word, side in (("was", change["old"]), ("now", change["new"])):
                timing = (
                    f" at {format_latency(side['latency_ms'])}" if side["latency_ms"] else ", which fails"
                )
                terminal.say(f"{word} {format_config(side['config'])}{timing}", indent=4)
    if bundle := outcome.bundle:
        terminal.say(
            f"Exported {count(bundle.entries, 'entry')} to {bundle.path}: {format_size(bundle.file_size)}."
        )


def print_advice(outcome: WarmUpResult) -> None:
    if not outcome.phases:
        return
    last, report = [phase for phase in outcome.phases if not phase.skipped][-1], outcome.report
    for warning in report["warnings"]:
        terminal.note(warning)
    if outcome.did_nothing:
        terminal.error("no test passed and nothing was cached; fix the cause above, and run this again")
        return
    if last.tests and last.tests.failed:
        terminal.note(
            f"{count(last.tests.failed, 'test')} failed; kernels that they did not reach are still cold"
        )
    managed = [miss for miss in report["misses"] if miss["kind"] in KINDS]  # a library may store the others
    if unsaved := {(m["name"], m["arguments"]) for m in managed if m["reason"] == "not cacheable"}:
        first_step = "" if "record" in report["modes"] else "warm up with --record and "
        terminal.note(
            f"the frameworks do not save {len(unsaved)} of these, so every job does them again in full; "
            f"to avoid that, {first_step}run jobs with CACHECTL_MODE=replay"
        )
    if report["shortlisted"]:
        terminal.note("--from timed only the best candidates; --revalidate times all of them")
    if outcome.bundle and outcome.bundle.damaged:
        terminal.note(
            f"left out {count(len(outcome.bundle.damaged), 'damaged entry')}; see `cachectl verify`"
        )
    if last.workers and outcome.exit_code == _NO_TESTS:
        terminal.error(
            f"pytest exited with {_NO_TESTS}; it found no test to run, so check the paths and its options"
        )
    elif outcome.exit_code:
        what = "pytest" if last.workers else "the command"
        terminal.error(
            f"{what} exited with {outcome.exit_code}; fix the cause above, and run this again to resume"
        )
    elif not report["processes"]:
        terminal.note(
            "no process ran with the hooks on; install cachectl into the Python that the command uses"
        )
    elif outcome.bundle and not outcome.bundle.entries:
        terminal.note("the bundle is empty, since nothing was compiled or tuned into these caches")


def title_of(phase: Phase) -> str:
    if phase.mode == "validate":
        return "Phase 2, validating serially"
    return "Phase 1, compiling and tuning" + (
        f" with {count(phase.workers, 'worker')}" if phase.workers else ""
    )


def counts_of(phase: Phase) -> str:
    if phase.skipped:
        return "not needed"
    words = [f"{phase.tests.done}/{phase.tests.total} tests"] if phase.tests else []
    words += [f"{phase.compiles} compiled", f"{phase.tunes} tuned"]
    return ", ".join(
        words + [f"{phase.validated} validated"] * bool(phase.validated or phase.mode == "validate")
    )


class ProgressLog:
    """Progress for a CI log: one line when a phase starts, and then one at intervals."""

    def __init__(self) -> None:
        self._shown: Phase | None = None

    def print(self, line: str) -> None:
        terminal.log(line)

    def show(self, phase: Phase) -> None:
        if self._shown is None or self._shown.mode != phase.mode:
            self.print(title_of(phase))
        elif phase.seconds - self._shown.seconds >= _LOG_EVERY_SECONDS:
            self.print(f"cachectl: {counts_of(phase)} after {phase.seconds:.0f} s")
        else:
            return
        self._shown = phase


class ProgressBar:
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
        # tqdm redraws a line with carriage returns, so show only its last state.
        self._bar.console.out(line.rstrip("\r").rpartition("\r")[2], highlight=False)

    def show(self, phase: Phase) -> None:
        if self._task is None:
            self.print(title_of(phase))
            self._task = self._bar.add_task("", total=None)
            self._bar.start()
        total, done = (phase.tests.total, phase.tests.done) if phase.tests else (None, 0)
        self._bar.update(self._task, description=counts_of(phase), total=total, completed=done)
        if phase.exit_code is not None:
            self._bar.stop()
            self._bar.remove_task(self._task)
            self._task = None

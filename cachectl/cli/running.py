"""Hooked runs: run, report."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Annotated, Any

import typer

from cachectl.api import Store
from cachectl.cli import output
from cachectl.cli.options import Json, takes_a_command
from cachectl.errors import CheckFailed
from cachectl.names import short_names
from cachectl.store import runs
from cachectl.units import count, format_config, format_latency

_ROWS_AFTER_A_RUN = 20


@takes_a_command
def run(
    store: Store,
    command: Annotated[list[str], typer.Argument(metavar="CMD", help="The command, after --.")],
    mode: Annotated[
        str | None,
        typer.Option("--mode", metavar="MODE", help="track (default), warmup, validate, record or replay."),
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit 3 if anything would be compiled or tuned.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON; the command's own output goes to stderr.")
    ] = False,
) -> None:
    """Run a command with the hooks on, then show its report.

    Exits with the command's code. Setting CACHECTL_MODE does the same without the report.

    \b
    Examples:
      cachectl run -- python train.py
      cachectl run --strict -- python serve.py --self-test
    """
    from cachectl.hooks.launch import NOT_HOOKED, run_hooked

    with _stdout_to_stderr() if as_json else nullcontext():
        outcome = run_hooked(store.locations, command, mode, strict)
    if as_json:
        output.print_json(outcome.report)
    elif outcome.report["processes"]:
        print_report(outcome.report, _ROWS_AFTER_A_RUN if outcome.kept and not strict else None)
    if outcome.strict_failure:
        raise CheckFailed(f"strict check failed: {outcome.strict_failure}")
    if not outcome.report["processes"]:
        output.note(NOT_HOOKED)
    elif strict and not (outcome.report["hits"] or outcome.report["pinned"]):
        output.note("the command loaded no kernel, so this check says nothing about the cache")
    raise typer.Exit(outcome.code)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def report(
    store: Store,
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's id, or its start.")] = "last",
    as_json: Json = False,
) -> None:
    """Show a hooked run's hits, its misses and why, and its time.

    \b
    Examples:
      cachectl report
      cachectl report nightly-1234 --json
    """
    found = runs.report(store.locations.store, run)
    if as_json:
        output.print_json(found)
    else:
        print_report(found)


def print_report(report: dict[str, Any], limit: int | None = None) -> None:
    seconds, processes = report["seconds"], report["processes"]
    who = "1 process" if processes == 1 else f"{processes:,} processes"
    output.say(f"Run {report['run']} ({', '.join(report['modes'])}; {who})", "bold")
    parts = [
        count(report["hits"], "hit"),
        count(report["compiles"], "compile") + _took(seconds["compiling"]),
        count(report["tunes"], "tuning") + _took(seconds["tuning"]),
    ]
    parts += [f"{report[name]:,} {name}" for name in ("recorded", "pinned") if report[name]]
    refused = sum(miss["refused"] for miss in report["misses"])
    parts += [f"{refused:,} refused"] if refused else []
    parts += [count(report["fallbacks"], "replay fallback")] if report["fallbacks"] else []
    parts += [f"{seconds['waiting']:.1f} s waiting for others"] if seconds["waiting"] >= 0.05 else []
    output.say(", ".join(parts))
    names = short_names(map(runs.kernel_of, report["misses"] + report["validations"]))
    misses, validations = (
        [item | {"name": names[runs.kernel_of(item)]} for item in report[part]]
        for part in ("misses", "validations")
    )
    _print_misses(misses, limit)
    _print_validations(report | {"validations": validations}, limit)
    for warning in report["warnings"]:
        output.say(f"Warning: {warning}", "yellow")


def _took(seconds: float) -> str:
    return f" ({seconds:.1f} s)" if seconds else ""


def _label(item: dict[str, Any]) -> str:
    return f"{item['name']}({item['arguments']})" if item["arguments"] is not None else str(item["name"])


def _print_misses(misses: list[dict[str, Any]], limit: int | None) -> None:
    """The candidates of one kernel share a row, and so does the same miss in several processes."""
    rows: Counter[tuple[str, str, str]] = Counter()
    for miss in misses:
        name = f"{miss['name']}, candidates" if miss["candidate"] else _label(miss)
        why = f"{miss['reason']}: {miss['detail']}" if miss["detail"] else miss["reason"]
        rows[miss["kind"], name, why] += 1
    if rows:
        output.say()
        table = [(f"{number:,}", *row) for row, number in rows.items()]
        output.table([("MISSES", "KIND", "KERNEL", "REASON"), *table[:limit]], right=[0], header=True)
        _print_rest(len(table), limit)


def _print_validations(report: dict[str, Any], limit: int | None) -> None:
    validations = sorted(report["validations"], key=lambda each: not each["corrected"])
    if not validations:
        return
    output.say()
    took = _took(report["seconds"]["validating"])
    output.say(
        f"Measured {count(len(validations), 'tuning')} again{took}, and corrected {report['corrected']}:"
    )
    for each in validations[:limit]:
        old, new = (format_latency(each[side]["latency_ms"]) or "no time" for side in ("old", "new"))
        if each["corrected"]:
            output.say(f"{_label(each)}: corrected", "green", indent=2)
            output.say(f"old {format_config(each['old']['config'])}, {old}", indent=4)
            output.say(f"new {format_config(each['new']['config'])}, {new}", indent=4)
        else:
            output.say(f"{_label(each)}: kept, {old} -> {new}", indent=2)
    _print_rest(len(validations), limit)


def _print_rest(rows: int, limit: int | None) -> None:
    if limit and rows > limit:
        output.say(f"... and {rows - limit:,} more, which `cachectl report` lists", indent=2)

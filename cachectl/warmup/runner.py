"""`warm_up`, which is also `Store.warm_up`: checking a warm-up's options, and starting it."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from cachectl.errors import UsageError
from cachectl.operations.caches import Caches, Path
from cachectl.util.filesystem import can_create
from cachectl.util.parallel import usable_cores

if TYPE_CHECKING:
    from cachectl.warmup.phases import Phase, WarmUpResult

DEFAULT_WORKERS = 16
DEFAULT_THREADS = 64


def warm_up(
    store: Caches,
    paths: Path | Sequence[Path] = (),
    arguments: Sequence[str] = (),
    *,
    shard: int = 0,
    total_shards: int = 1,
    workers: int | None = None,
    max_workers: int | None = None,
    validate: bool = True,
    revalidate: bool = False,
    record: bool = False,
    baselines: bool = False,
    from_state: Path | None = None,
    top: int | None = None,
    output: Path | None = None,
    on_progress: Callable[[Phase], None] = lambda phase: None,
    on_line: Callable[[str], None] | None = None,
) -> WarmUpResult:
    """Compile and tune a pytest suite in parallel, and validate its winners.

    `arguments` are passed to pytest. Without `paths` they may instead be a command to run. With `baselines`,
    the suite's benchmarks also time the implementations that they compare with.

    `on_progress` is called as a phase starts, about twice a second, and as it ends. `on_line` takes the
    children's output, which otherwise goes to this process's streams.
    """
    # Every command loads this module with `Store`, so the work is imported only now.
    from cachectl.operations.export import export_state
    from cachectl.warmup.phases import WarmUpRun
    from cachectl.warmup.progress import BASELINES
    from cachectl.warmup.suite import Suite

    given = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    is_command = bool(arguments) and not (given or arguments[0].startswith("-"))
    if is_command and ((shard, total_shards) != (0, 1) or workers is not None):
        raise UsageError("-n, --shard and --total-shards divide pytest's files; leave them out for a command")
    if revalidate and not validate:
        raise UsageError("--revalidate and --no-validate exclude each other; choose one")
    from_state = from_state or (not revalidate and os.environ.get("CACHECTL_FROM", "").strip()) or None
    _check_shortlisting(from_state, top, revalidate)
    if output is not None:
        _check_writable(os.fspath(output))
    cores = usable_cores()
    settings = {
        "CACHECTL_MAX_WORKERS": str(min(max_workers or _threads_from_environment(), cores)),
        "CACHECTL_VALIDATE": "all" if revalidate else "pending",
        BASELINES: "1" if baselines else "",
        **({"CACHECTL_TOP": str(top)} if top else {}),
    }
    workers = workers or min(DEFAULT_WORKERS, cores)
    job = arguments if is_command else Suite(store, given, arguments, workers, shard, total_shards)
    run = WarmUpRun(store, record or _is_recording(), on_progress, on_line)
    outcome = run.perform(job, validate, from_state, settings)
    if output is not None and not outcome.exit_code:
        outcome.bundle = export_state(store, output, None, "live", with_files=True, allow_empty=True)
    return outcome


def _check_shortlisting(from_state: object, top: int | None, revalidate: bool) -> None:
    if from_state and revalidate:
        raise UsageError("--from times a few candidates and --revalidate all; run one after the other")
    if top is not None and not from_state:
        raise UsageError("--top says how many candidates to take from an earlier state; name it with --from")
    if top is not None and top < 1:
        raise UsageError("--top must be 1 or more")


def _check_writable(output: str) -> None:
    """Check the output path up front, because the warm-up may take hours."""
    if os.path.isdir(output) or not can_create(os.path.dirname(os.path.realpath(output))):
        raise UsageError(f"cannot write the bundle to {output}; give -o a file in a writable directory")


def _threads_from_environment() -> int:
    for name in ("CACHECTL_MAX_WORKERS", "TILEOPS_WARMUP_MAX_WORKERS"):
        if text := os.environ.get(name, "").strip():
            if not text.isdecimal() or not int(text):
                raise UsageError(f"{name} is {text!r}; set it to a number of threads, 1 or more")
            return int(text)
    return DEFAULT_THREADS


def _is_recording() -> bool:
    """Whether the environment asks for mode `record`, which the phases' own modes would otherwise replace."""
    return "record" in map(str.strip, os.environ.get("CACHECTL_MODE", "").split(","))

"""A warm-up's two phases: a parallel one that compiles, tunes and validates, then a serial one for what that left.

Each is a fresh process under the hooks. The caches hold all the state, so running it again resumes.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cachectl.bundle.writer import listing
from cachectl.errors import NoMatch
from cachectl.formats.candidates import timings_in
from cachectl.machine import nvidia_smi
from cachectl.operations.caches import Caches, Path
from cachectl.operations.export import Export
from cachectl.operations.listing.timings import tunings_with_timings
from cachectl.remote.helper.final_push import FinalPush
from cachectl.runs import directory_of, group_of, logs, new_run_id
from cachectl.runs.endings import ExitFile
from cachectl.runs.events import Event
from cachectl.runs.report import RunReport, summarise
from cachectl.runs.settings import GPU_TURNS
from cachectl.states.state import State
from cachectl.store.history.operations import fold
from cachectl.util.filesystem import make_directories, write_file
from cachectl.util.reprs import short_repr
from cachectl.util.scratch import scratch_directory
from cachectl.warmup import plugin, progress
from cachectl.warmup.child import run_child
from cachectl.warmup.suite import Suite

# A test that fails, or runs out of memory, has still compiled its kernel.
_PYTEST_SUCCESS = (0, 1)


class Phase(NamedTuple):
    """The progress of a running phase, or the result of a finished one."""

    mode: str  # "warmup" or "validate"
    workers: int | None  # None for a user's command, which starts its own workers
    seconds: float = 0
    compiles: int = 0
    tunes: int = 0
    validated: int = 0
    tests: progress.Tests | None = None
    exit_code: int | None = None
    skipped: bool = False  # the parallel phase left nothing for it to do
    skipped_baselines: int = 0

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"tests": self.tests and self.tests._asdict()}


@dataclass
class WarmUpResult:
    files: list[str]  # what pytest was given
    report: RunReport  # the report of `cachectl report`, covering both phases
    phases: list[Phase] = field(default_factory=list)
    bundle: Export | None = None
    exit_code: int = 0
    did_nothing: bool = False  # no test passed, and none reached a kernel

    @property
    def skipped_baselines(self) -> int:
        """Their kernels stay cold. The second phase repeats tests, so it skips the same ones again."""
        return max((phase.skipped_baselines for phase in self.phases), default=0)

    def __repr__(self) -> str:
        return short_repr(self, "exit_code", "files", "phases", "bundle")

    def to_json(self) -> dict[str, Any]:
        return {
            **self.report,
            "files": self.files,
            "phases": [phase.to_json() for phase in self.phases],
            "skipped_baselines": self.skipped_baselines,
            "bundle": self.bundle and self.bundle.to_json(),
            "exit_code": self.exit_code,
        }


def _can_see_gpu_load() -> bool:
    """Otherwise nothing could confirm that the GPU is quiet while the workers pause, so all is timed serially."""
    return any(None not in load for load in nvidia_smi.loads().values())


def _reached_every_test(phase: Phase) -> bool:
    """xdist gives up after several workers have crashed."""
    return phase.tests is None or phase.tests.done >= phase.tests.total


def _expects_a_pass(phase: Phase, is_shard: bool) -> bool:
    """Whether the phase counts as failed unless a test passed or a cache was used.

    Skipping every test is accepted only in a shard, whose few files may all be for another GPU.
    """
    ran_tests = bool(phase.tests and phase.tests.done)
    return phase.exit_code == 1 or (phase.exit_code == 0 and ran_tests and not is_shard)


class WarmUpRun:
    """Both phases log to one run, so that `cachectl report` and `--used-by last` cover the whole warm-up."""

    def __init__(
        self,
        store: Caches,
        record: bool,
        on_progress: Callable[[Phase], None],
        on_line: Callable[[str], None] | None,
    ) -> None:
        self._locations, self._on_progress, self._on_line = store.locations, on_progress, on_line
        self._store, self._id, self._started_ns = store, new_run_id(), time.time_ns()
        self._extra_mode = ",record" if record else ""
        self._push = FinalPush(store.settings, self._id, store.notify)
        self._exit_file = ExitFile(directory_of(self._locations.store, self._id), "warmup")
        self._counted = progress.LogCounter(self._locations.store, self._id)

    def perform(
        self, job: Suite | Sequence[str], validate: bool, from_state: Path | None, settings: dict[str, str]
    ) -> WarmUpResult:
        """`job` is a suite or a command, and `settings` are variables for the hooks."""
        outcome = WarmUpResult(job.files if isinstance(job, Suite) else [], self._report())
        self._exit_file.create()
        with scratch_directory() as scratch:
            variables = {
                **settings,
                "CACHECTL_FROM": os.path.join(scratch, "from.parquet") if from_state else "",
                plugin.PASSED: os.path.join(scratch, "passed"),
            }
            if from_state:
                with self._store.open(from_state) as earlier:
                    _write_timings(earlier, variables["CACHECTL_FROM"])
            if not (isinstance(job, Suite) and job.is_empty_shard):
                self._perform_phases(job, validate, variables, scratch, outcome)
        self._exit_file.fill(outcome.exit_code)
        outcome.report = self._report()
        self._push.perform(self._events(), outcome.exit_code)
        return outcome

    def _perform_phases(
        self,
        job: Suite | Sequence[str],
        validate: bool,
        variables: dict[str, str],
        scratch: str,
        outcome: WarmUpResult,
    ) -> None:
        suite = job if isinstance(job, Suite) else None
        phases = [Phase("warmup", suite.workers if suite else None)]
        phases += [Phase("validate", 1 if suite else None)] if validate else []
        validates_in_parallel = validate and _can_see_gpu_load()
        for phase in phases:
            own = {progress.PROGRESS: os.path.join(scratch, phase.mode), GPU_TURNS: ""}
            if validates_in_parallel and phase.mode == "warmup":
                own[GPU_TURNS] = os.path.join(scratch, "turns")
                os.mkdir(own[GPU_TURNS])
            elif validates_in_parallel and _reached_every_test(outcome.phases[0]):
                if not (tests := progress.pending_tests(self._events())):
                    no_tests = progress.Tests(0, 0, 0) if suite else None
                    outcome.phases.append(phase._replace(tests=no_tests, exit_code=0, skipped=True))
                    return
                own |= progress.select_tests(tests, os.path.join(scratch, "pending")) if suite else {}
            command = job.command(phase.workers or 1) if isinstance(job, Suite) else job
            outcome.phases.append(done := self._perform(phase, command, variables | own))
            if suite and _expects_a_pass(done, suite.is_shard):
                outcome.did_nothing = not (
                    os.path.exists(variables[plugin.PASSED]) or self._has_cached_anything()
                )
            if outcome.did_nothing or (done.exit_code and not (suite and done.exit_code in _PYTEST_SUCCESS)):
                outcome.exit_code = 1 if outcome.did_nothing else done.exit_code or 0
                return

    def _events(self) -> list[Event]:
        return logs.read_events(logs.log_files(self._locations.store, self._id))

    def _report(self) -> RunReport:
        return summarise(self._id, self._events())

    def _has_cached_anything(self) -> bool:
        """Whether this run created or used any entry.

        An earlier run's entries count only if they were used.
        """
        if any(self._counted.events()[name] for name in ("hit", "compiled", "tuned")):
            return True
        live = self._store.live()  # for processes that ran without the hooks
        return any(live.touched_since(live.entries(), self._started_ns))

    def _perform(self, phase: Phase, command: Sequence[str], variables: dict[str, str]) -> Phase:
        started, before = time.monotonic(), self._counted.events()

        def publish(exit_code: int | None = None) -> Phase:
            seen = self._counted.events() - before
            now = phase._replace(
                seconds=round(time.monotonic() - started, 2),
                compiles=seen["compiled"],
                tunes=seen["tuned"],
                validated=seen["validated"],
                skipped_baselines=seen[progress.SKIPPED_BASELINE],
                tests=progress.read(variables[progress.PROGRESS]),
                exit_code=exit_code,
            )
            self._on_progress(now)
            return now

        # Fail now if the store is not writable. The hooks would only warn, wasting the whole phase.
        make_directories(directory_of(self._locations.store, self._id))
        publish()
        mode, settings = phase.mode + self._extra_mode, self._store.settings
        environment = logs.child_environment(self._locations, settings, mode, self._id, command)
        environment |= variables | self._push.variables()
        # A job may set this variable to check its caches, but its warm-up must still be able to fill them.
        environment.pop("CACHECTL_STRICT", None)
        exit_code = run_child(command, environment, publish, self._on_line)
        fold(self._locations, group_of(self._id))  # for processes that could not merge their records at exit
        return publish(exit_code)


def _write_timings(state: State, path: str) -> None:
    """Read once for all workers. Refuses a state that could save no time, before hours are spent."""
    tunings = tunings_with_timings(state)
    if not any(map(timings_in, tunings)):
        has = "only the winners of its tunings, not their candidates' timings" if tunings else "no tunings"
        raise NoMatch(f"{state.name} holds {has}; give --from the result of a warm-up, or leave it out")
    write_file(path, listing([entry._replace(digest=entry.digest or entry.mark) for entry in tunings]))

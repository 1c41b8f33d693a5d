"""What an adapter tells about one tuning, so that all three tuners are treated alike."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from cachectl.formats.base.values import flat_config
from cachectl.formats.candidates import TIMINGS, as_fact
from cachectl.hooks.explain.texts import short_hash
from cachectl.hooks.interruptions import is_framework_error
from cachectl.hooks.serve.request import Place, Request
from cachectl.hooks.session import StrictMiss
from cachectl.model.entry import Candidate, Entry, Files
from cachectl.model.private_texts import digest_of, screened_record_name

# The field of a record that says which of several candidates with equal JSON won. The first has none.
OCCURRENCE = "nth_alike"


class Winner(NamedTuple):
    record: dict[str, Any]  # its config, as a file of recorded configs holds it
    latency_ms: float | None
    native: Any
    reference_ms: float | None = None  # the time of the tuner's reference program

    @property
    def config(self) -> dict[str, Any]:
        return flat_config(self.record)

    def to_json(self) -> dict[str, Any]:
        return {"config": self.config, "latency_ms": self.latency_ms}


class RecordName(NamedTuple):
    """What a tuning is called in a file of recorded configs."""

    kernel: str
    short: str  # the name in older files, which several kernels may share
    key: str
    candidates: str  # a hash of the list of configs
    # What an earlier release called it, once cleaned and as it was. These are looked up, but never shown.
    earlier: tuple[RecordName, ...] = ()

    @property
    def with_candidates(self) -> str:
        """For a program that tunes one call over several lists of configs."""
        return f"{self.kernel}@{self.candidates[:8]}"

    @classmethod
    def of(cls, request: Request, short: str, key: str, candidates: str, closure: str = "") -> RecordName:
        """`key` and `closure` are not screened yet."""
        _, module, qualname, _, twin = request.kernel
        kernel = (
            f"{module}::{qualname}" + (f"#{twin + 1}" if twin else "") + (f"({closure})" if closure else "")
        )
        shown = screened_record_name(kernel, key, request.public)
        others = dict.fromkeys([screened_record_name(kernel, key), (kernel, key)])
        earlier = tuple(
            cls(name, short, values, candidates) for name, values in others if (name, values) != shown
        )
        return cls(shown[0], short, shown[1], candidates, earlier)


class Tuning(ABC):
    """The tuning of one kernel for one key. Its methods call the framework through `as_framework_call`."""

    request: Request
    name: RecordName
    signature: str | None = None  # as `Entry.signature`, if that is enough to recognise the stored tuning
    checked = True  # False if the program turned the tuner's correctness check off
    stored_entry: Entry | None = None  # set by the latest lookup
    kernel_id: str | None = None  # set by `prepare`: the winner's kernel, unless the tuning holds it

    @abstractmethod
    def load(self) -> Winner | None:
        """The stored winner."""

    @abstractmethod
    def to_sweep(self) -> list[Winner]:
        """The candidates that the framework would time, after its own pruning."""

    @abstractmethod
    def compile(self, candidates: list[Winner]) -> None:
        """Compile these in parallel, ahead of their sweep."""

    @abstractmethod
    def uncompilable(self) -> list[Winner]:
        """The candidates for which `compile` failed."""

    @abstractmethod
    def sweep(self, candidates: list[Winner] | None, *, reuse: bool, precise: bool = False) -> Winner:
        """The framework's choice among these candidates, or among all. It checks each and times it once.

        With `reuse`, timings that the framework has stored count. With `precise`, its default timer is
        replaced by `timing.device_timer`.
        """

    @abstractmethod
    def timed(self) -> list[Winner]:
        """After a sweep: its candidates, each with its latency, or with None if it failed."""

    @abstractmethod
    def time(self, candidate: Winner) -> float | None:
        """After a precise sweep: time one of its candidates again."""

    @abstractmethod
    def adopt(self, winner: int, latencies: list[float | None]) -> Winner:
        """Replace the sweep's winner and latencies. Both arguments refer to the list from `timed`."""

    @abstractmethod
    def save(self, winner: Winner) -> None:
        """After a sweep: store its result as the framework would, where nothing is stored yet."""

    @abstractmethod
    def files(self, winner: Winner) -> list[tuple[Place, Files]]:
        """After a sweep: the contents of the entries that make this the stored winner."""

    @abstractmethod
    def decode(self, config: dict[str, Any]) -> tuple[Winner, bool]:
        """A flat config as a winner, and whether it is among the candidates."""

    @abstractmethod
    def prepare(self, winner: Winner) -> Winner:
        """Compile or load its kernel, without launching it."""

    @abstractmethod
    def after_timing(self, winner: Winner) -> None:
        """Undo what timed launches did to the program's arguments, and free what they needed."""

    @abstractmethod
    def key_without_source(self) -> object:
        """All that the key holds besides the kernel's text and its place."""

    @abstractmethod
    def candidate_programs(self) -> list[str | None]:
        """The program that the source gives now for each candidate. It may run the front end for each."""

    def add_to_sweep(self, candidate: Winner) -> None:  # noqa: B027  only FlagGems' sweep can pass one over
        """After a precise sweep: time a candidate that it did not try."""

    def record_of(self, winner: Winner) -> dict[str, Any]:
        """The winner as a file of recorded configs holds it."""
        return winner.record

    def facts_of(self, winner: Winner) -> dict[str, Any]:
        """Facts about the winner that a listing cannot read from the entry's files."""
        return {}

    def timings_fact(self) -> dict[str, Any]:
        """The fact that holds the sweep's timings, for an entry whose files do not. Empty without a sweep."""
        timed = [Candidate(each.config, each.latency_ms) for each in self.timed()]
        return {TIMINGS: as_fact(timed)} if timed else {}

    def timing_entries(self) -> list[tuple[str, Place]]:
        """The kinds and places of the entries that hold this tuning's timings, if they are stored apart."""
        return []


def is_candidate_failure(error: Exception) -> bool:
    """Whether the framework has failed on a config, which another config may cure."""
    return is_framework_error(error) and not isinstance(error, StrictMiss)


def result_or_error(call: Callable[[], Any]) -> Any:
    """For work on one candidate, whose failure does not end the tuning."""
    try:
        return call()
    except StrictMiss:
        raise
    except Exception as error:
        return error


def program_id_of(configs: Sequence[Any], program_of: Callable[[Any], str | None]) -> str | None:
    """Tells apart the tunings under one key, by the programs of the first and the last config that have one.

    The winner's would keep two tunings of one source from competing, and all configs' would slow every start.
    """
    ends = [next(filter(None, map(program_of, order)), None) for order in (configs, reversed(configs))]
    return short_hash(*ends) if any(ends) else None


def record_key(elements: Iterable[object]) -> str:
    return json.dumps([repr(element) for element in elements])


def with_occurrence(
    candidates: Iterable[Winner], winner: Winner, is_winner: Callable[[Any], bool]
) -> dict[str, Any]:
    """The winner's record. Candidates can differ in what JSON cannot show, such as a function."""
    alike = [candidate.native for candidate in candidates if candidate.config == winner.config]
    earlier = next((at for at, native in enumerate(alike) if is_winner(native)), 0)
    return winner.record | ({OCCURRENCE: earlier + 1} if earlier else {})


def find_candidate(candidates: Iterable[Winner], config: dict[str, Any]) -> Winner | None:
    """The reverse of `with_occurrence`, for a flat config."""
    wanted = dict(config)
    earlier = wanted.pop(OCCURRENCE, 1) - 1
    alike = [candidate for candidate in candidates if _is_spelt_as(candidate.config, wanted)]
    return alike[earlier] if 0 <= earlier < len(alike) else None


def _is_spelt_as(config: dict[str, Any], stored: dict[str, Any]) -> bool:
    """An earlier release stored an object's text, where a config now has its digest."""
    return config.keys() == stored.keys() and all(
        config[name] in (value, digest_of(str(value))) for name, value in stored.items()
    )

"""One round of compile-once: the root builds, then the other ranks get what they lack.

Messages go through the process group's key-value store rather than its collectives. That works the same on
every backend, needs no GPU memory, and a wait that runs out is an exception, where NCCL would abort the job.

    root                                  every other rank
    build                         <----   post a random greeting
    reply with the round's prefix ---->   confirm under that prefix
    post the offer                ---->   wait for the offer
    wait for all answers          <----   answer whether it lacks the offered entries
    post the bundle, if any does  ---->   unpack it, if it asked
                                          build, which is now a cache hit

torchrun keeps its store over a restart, and nothing that the ranks know counts restarts alike on all nodes.
The greetings make sure that no rank takes a message of an earlier life for one of this.
"""

from __future__ import annotations

import json
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from cachectl.filesystem import unique_name
from cachectl.hooks import gpu
from cachectl.hooks.session import session, summary

TIMEOUT_VARIABLE = "CACHECTL_COMPILE_TIMEOUT"
_CHUNK_BYTES = 4 * 2**20  # a TCPStore refuses values over 8 MiB
_LONGEST_POLL_SECONDS = 0.05
_SILENT_WAIT_SECONDS = 10
_thread = threading.local()
_rounds: WeakKeyDictionary[Any, Iterator[int]] = WeakKeyDictionary()  # by group

Result = TypeVar("Result")
Offer = dict[str, Any]


class Work(Protocol[Result]):
    """Something that every rank needs. An offer describes the root's result, in JSON types."""

    name: str

    def build(self, offer: Offer | None) -> Result: ...
    def offer(self, result: Result) -> Offer: ...
    def lacks(self, offer: Offer) -> bool: ...
    def pack(self, offer: Offer) -> bytes: ...
    def unpack(self, bundle: bytes) -> None: ...


@contextmanager
def part_of_a_round() -> Iterator[None]:
    """What a build needs in its turn, such as a tuner's candidates, is no round of its own on this thread."""
    before, _thread.in_round = getattr(_thread, "in_round", False), True
    try:
        yield
    finally:
        _thread.in_round = before


def build_once(work: Work[Result], group: Any, root: int, timeout: float | None) -> Result:
    """Every rank of the group calls this, in the same order. `root` is a rank within the group."""
    if getattr(_thread, "in_round", False) or not (dist.is_available() and dist.is_initialized()):
        return work.build(None)
    group = dist.group.WORLD if group is None else group
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise ValueError("this process is not in compile_group; call compile_once only on the group's ranks")
    if not 0 <= root < size:
        raise ValueError(f"compile_root={root} is not a rank of compile_group; give one from 0 to {size - 1}")
    if size == 1:
        return work.build(None)
    board = _Board(group, work.name, timeout)
    with part_of_a_round():
        return _lead(work, board) if rank == root else _follow(work, board, root)


def _lead(work: Work[Result], board: _Board) -> Result:
    try:
        result = work.build(None)
    except BaseException as error:
        failure = f"{type(error).__name__}: {error}"
        with suppress(RuntimeError):  # the root's own failure matters more than a lost rank
            board.gather(patient=isinstance(error, Exception))
            board.post("offer", {"failure": failure})
            board.leave(linger=isinstance(error, Exception))
        if isinstance(error, Exception):
            raise _root_failure(work, failure) from error
        raise

    offer = _attempt(work, "describe", lambda: work.offer(result))
    board.gather()
    board.post("offer", {"gpu": _gpu_model(), "offer": offer})
    answers = board.read({other: f"lacks/{other}" for other in board.others})
    if offer is not None and any(answers):
        board.post_bundle(_attempt(work, "send", lambda: work.pack(offer)) or b"")
    board.leave()
    return result


def _follow(work: Work[Result], board: _Board, root: int) -> Result:
    board.join(root)
    (message,) = board.read({root: "offer"})
    if "failure" in message:
        with suppress(RuntimeError):
            board.leave()
        raise _root_failure(work, message["failure"])

    offer = message["offer"] if message["gpu"] == _gpu_model() else None
    lacks = offer is not None and bool(_attempt(work, "look for", lambda: work.lacks(offer)))
    board.post(f"lacks/{board.rank}", lacks)
    bundle = board.read_bundle(root) if lacks else b""
    board.leave()
    if bundle:
        _attempt(work, "store", lambda: work.unpack(bundle))
    return work.build(offer)


def _root_failure(work: Work[Any], failure: str) -> RuntimeError:
    return RuntimeError(f"compile_once: the root failed to build {work.name}: {failure}")


def _attempt(work: Work[Any], verb: str, step: Callable[[], Result]) -> Result | None:
    """A full disk or a read-only cache costs a compile, not the job."""
    try:
        return step()
    except Exception as error:
        problem = f"could not {verb} the root's {work.name} ({summary(error)})"
        session.say(f"compile_once {problem}; ranks without it build their own")
        return None


def _gpu_model() -> str | None:
    found = gpu.describe(torch.cuda)
    return found.name if found else None


def _timeout_seconds(group: Any, store: Any, given: float | None) -> float:
    setting = os.environ.get(TIMEOUT_VARIABLE) if given is None else given
    if setting is None or setting == "":
        with suppress(AttributeError, IndexError, RuntimeError):  # torch has no public way to ask
            return float(group._get_backend(group._device_types[0]).options._timeout.total_seconds())
        return float(store.timeout.total_seconds())
    with suppress(TypeError, ValueError):
        if 0 < float(setting) < math.inf:
            return float(setting)
    source = TIMEOUT_VARIABLE if given is None else "compile_timeout"
    raise ValueError(f"{source} is {setting!r}; give a positive number of seconds")


class _Board:
    """The messages of one round. No wait is longer than the timeout."""

    def __init__(self, group: Any, name: str, timeout: float | None) -> None:
        self.rank: int = dist.get_rank(group)
        members = dist.get_process_group_ranks(group)
        self.others = [rank for rank in range(len(members)) if rank != self.rank]
        self._may_host_store = dist.get_rank() == min(members)
        self._store = dist.distributed_c10d._get_process_group_store(group)
        self._name = name
        self._timeout = _timeout_seconds(group, self._store, timeout)
        self._lobby = self._prefix = f"cachectl/{next(_rounds.setdefault(group, count()))}"

    def gather(self, patient: bool = True) -> None:
        """The root gives the round a new prefix, and tells each rank. A greeting may be of an earlier life."""
        self._prefix, answered = f"cachectl/{unique_name()}", set[str]()
        greetings = [f"{self._lobby}/greeting/{rank}" for rank in self.others]

        def answer() -> None:
            for key in greetings:
                if (
                    self._call("check", [key])
                    and (greeting := self._call("get", key).decode()) not in answered
                ):
                    self._call("set", f"{self._lobby}/reply/{greeting}", self._prefix)
                    answered.add(greeting)

        answer()
        if patient:
            self._wait({rank: f"joined/{rank}" for rank in self.others}, meanwhile=answer)
            for key in (*greetings, *(f"{self._lobby}/reply/{greeting}" for greeting in answered)):
                self._call("delete_key", key)

    def join(self, root: int) -> None:
        greeting = unique_name()
        self._call("set", self._key(f"greeting/{self.rank}"), greeting)
        self._wait({root: f"reply/{greeting}"})
        self._prefix = self._call("get", self._key(f"reply/{greeting}")).decode()
        self.post(f"joined/{self.rank}", True)

    def post(self, key: str, value: Any) -> None:
        self._call("set", self._key(key), json.dumps(value))

    def read(self, key_by_rank: dict[int, str]) -> list[Any]:
        self._wait(key_by_rank)
        return [json.loads(self._call("get", self._key(key))) for key in key_by_rank.values()]

    def post_bundle(self, bundle: bytes) -> None:
        starts = range(0, len(bundle), _CHUNK_BYTES)
        for number, start in enumerate(starts):
            self._call("set", self._key(f"chunk/{number}"), bundle[start : start + _CHUNK_BYTES])
        self.post("chunks", len(starts))

    def read_bundle(self, root: int) -> bytes:
        (chunks,) = self.read({root: "chunks"})
        return b"".join(self._call("get", self._key(f"chunk/{number}")) for number in range(chunks))

    def leave(self, linger: bool = True) -> None:
        """The store dies with its host, so that rank leaves last. It also deletes the round's messages."""
        if not self._may_host_store:
            self.post(f"left/{self.rank}", True)
        elif linger:
            self._wait({other: f"left/{other}" for other in self.others})
            sent = self._call("check", [self._key("chunks")])
            chunks = int(self._call("get", self._key("chunks"))) if sent else 0
            keys = ["offer", "chunks", *(f"chunk/{number}" for number in range(chunks))]
            ranks = [self.rank, *self.others]
            keys += [f"{message}/{rank}" for rank in ranks for message in ("joined", "lacks", "left")]
            for key in keys:
                self._call("delete_key", self._key(key))

    def _wait(self, key_by_rank: dict[int, str], meanwhile: Callable[[], None] = lambda: None) -> None:
        # Polling leaves the store's connection free for other threads, and lets Ctrl-C through.
        keys = {rank: self._key(key) for rank, key in key_by_rank.items()}
        started, pause = time.monotonic(), 0.001

        def awaited() -> str:
            silent = ", ".join(str(rank) for rank, key in keys.items() if not self._call("check", [key]))
            return f"waiting for rank {silent} to handle {self._name}"

        while not self._call("check", list(keys.values())):
            waited = time.monotonic() - started
            if waited > self._timeout:
                raise RuntimeError(
                    f"compile_once: timed out after {self._timeout:g} s {awaited()}; "
                    f"if it is alive and makes the same call, raise {TIMEOUT_VARIABLE}"
                )
            if _SILENT_WAIT_SECONDS < waited < _SILENT_WAIT_SECONDS + 1:
                session.say_once(
                    "compile_once", f"compile_once is {awaited()}; without it each rank builds its own"
                )
            meanwhile()
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_POLL_SECONDS)

    def _key(self, key: str) -> str:
        return f"{self._prefix}/{key}"

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._store, method)(*arguments)
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise RuntimeError(
                f"compile_once: lost the process group while handling {self._name} ({cause}); "
                "see the log of rank 0, which usually hosts its store"
            ) from error

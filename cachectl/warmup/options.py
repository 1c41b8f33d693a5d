"""Checking a warm-up's options before it starts, and reading those that the environment gives."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from cachectl.errors import UsageError

DEFAULT_THREADS = 64


def check_target(
    paths: Sequence[Any], arguments: Sequence[str], for_pytest: bool, validate: bool, again: bool
) -> None:
    if not paths and (not arguments or arguments[0].startswith("-")):
        raise UsageError("say what to warm up: `cachectl warmup PATH...`, or `cachectl warmup -- COMMAND`")
    if not paths and for_pytest:
        raise UsageError("-n, --shard and --total-shards divide pytest's files; leave them out for a command")
    if again and not validate:
        raise UsageError("--revalidate and --no-validate exclude each other; choose one")


def check_shortlisting(from_state: object, top: int | None, revalidate: bool) -> None:
    if from_state and revalidate:
        raise UsageError("--from times a few candidates and --revalidate all; run one after the other")
    if top is not None and not from_state:
        raise UsageError("--top says how many candidates to take from an earlier state; name it with --from")
    if top is not None and top < 1:
        raise UsageError("--top must be 1 or more")


def check_writable(output: str) -> None:
    """Check the output path up front, because the warm-up may take hours."""
    existing = os.path.dirname(os.path.realpath(output))
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    if os.path.isdir(output) or not (os.path.isdir(existing) and os.access(existing, os.W_OK)):
        raise UsageError(f"cannot write the bundle to {output}; give -o a file in a writable directory")


def threads_from_environment() -> int:
    for name in ("CACHECTL_MAX_WORKERS", "TILEOPS_WARMUP_MAX_WORKERS"):
        if text := os.environ.get(name, "").strip():
            if not text.isdecimal() or not int(text):
                raise UsageError(f"{name} is {text!r}; set it to a number of threads, 1 or more")
            return int(text)
    return DEFAULT_THREADS


def is_recording() -> bool:
    """Whether the environment asks for mode `record`, which the phases' own modes would otherwise replace."""
    return "record" in map(str.strip, os.environ.get("CACHECTL_MODE", "").split(","))

"""What every hooked interpreter needs to join a run, apart from `runs` because that is slower to import."""

import os
import time

FORMAT = 1
SUFFIX = ".jsonl"
# Set by `cachectl run`: stores to log in, one a line. Every process then logs its start in the first it can.
LOG_STORES = "CACHECTL_LOG_STORES"


def new_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(3).hex()}"


def group_of(run: str) -> str:
    """What the changes that a run's hooks make are called in the history."""
    return f"run {run}"


def directory_of(store: str, run: str) -> str:
    """Any text can name a run, so it is quoted as in a URL."""
    spelt = (chr(b) if bytes([b]).isalnum() or b in b"-_" else f"%{b:02X}" for b in os.fsencode(run))
    return os.path.join(store, "runs", "".join(spelt))

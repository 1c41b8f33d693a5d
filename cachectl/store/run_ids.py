"""What every hooked interpreter needs to join a run, apart from `runs` because that is slower to import."""

import os
import time

# Set by `cachectl run`: stores to log in, the first that can be written. Every process then says it started.
LOG_STORES = "CACHECTL_LOG_STORES"


def new_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(3).hex()}"

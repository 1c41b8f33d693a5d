"""What else the frameworks need before they use the entries that were imported."""

from __future__ import annotations

import os

from cachectl.api import Store
from cachectl.operations.merge import ALREADY_THERE
from cachectl.store.plan import Plan


def advise_on_import(store: Store, plan: Plan) -> None:
    """Say what else the frameworks need before they use what was imported."""
    arrived = plan.incoming + [entry for entry, reason in plan.skipped if reason == ALREADY_THERE]
    kinds = set() if os.environ.get("CACHECTL_MODE") else {entry.kind for entry in arrived}
    if "triton-autotune" in kinds and os.environ.get("TRITON_CACHE_AUTOTUNING") != "1":
        plan.notes.append(
            "Triton ignores stored tunings unless the hooks are on, as after `cachectl env`, "
            "or TRITON_CACHE_AUTOTUNING=1 is set"
        )
    if "tilelang-autotune" in kinds:
        plan.notes.append(
            "without the hooks, a stored tilelang tuning runs its old code after an edit to a helper; "
            "use `cachectl run` or `cachectl env`"
        )
    files = {entry.key.partition("/")[0] for entry in plan.incoming if entry.family == "flaggems"}
    for name in sorted(files) if not store.locations.cache("flaggems").file else ():
        if not name.startswith("TunedConfig"):
            plan.notes.append(f"FlagGems reads config_cache/{name} only if FLAGGEMS_DB_URL names it")

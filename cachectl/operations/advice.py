"""Notes on what the user must still do before the frameworks use imported entries."""

from __future__ import annotations

from cachectl.formats import FORMATS
from cachectl.grouping import grouped
from cachectl.locations import Locations
from cachectl.machine.mounts import mount_of
from cachectl.operations.destinations import ALREADY_THERE
from cachectl.store.plan import Plan


def add_import_notes(locations: Locations, plan: Plan) -> Plan:
    present = [entry for entry, reason in plan.skipped if reason == ALREADY_THERE]
    kinds = {entry.kind for entry in plan.incoming + present}
    written = grouped(plan.incoming, lambda entry: entry.family)
    for cache in locations.caches:
        if cache.writable and not cache.label:
            plan.notes += FORMATS[cache.family].import_notes(cache, written.get(cache.family, []), kinds)
    return plan


def mount_warnings(locations: Locations) -> list[str]:
    """Warn about noexec mounts. The loader's error, "failed to map segment", looks like a damaged entry."""
    with_libraries = [c for c in locations.caches if any(k.holds_libraries for k in FORMATS[c.family].kinds)]
    mounts = (mount_of(cache.path) for cache in with_libraries)
    return [
        f"{point} is mounted noexec, so no library in the caches there can be loaded, however sound; "
        "remount it with exec, or set CACHECTL_ROOT to another place"
        for point in dict.fromkeys(mount.point for mount in mounts if mount and "noexec" in mount.options)
    ]

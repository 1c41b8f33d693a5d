"""The store's history: a log of records, manifests that list entries, and packs that hold contents.

`docs/history.md` says how it behaves, and `docs/formats.md` what lies on disk.
"""

from cachectl.store.history.files import History
from cachectl.store.history.records import SNAPSHOT, Record, Step

__all__ = ["SNAPSHOT", "History", "Record", "Step"]

"""The caches where they lie, and what cachectl keeps about them: index, facts, locks, the executor and history."""

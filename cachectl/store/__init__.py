"""The live caches, and what cachectl keeps about them: index, facts, locks, the executor and history."""

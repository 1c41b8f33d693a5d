"""Comparing two states: what changed, what explains a slowdown, and whether a change may pass."""

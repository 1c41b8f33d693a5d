"""Finds states in paths, archives, URLs and CI artifacts."""

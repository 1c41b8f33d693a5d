"""Fetching an entry at a miss, from the root or from the remote."""

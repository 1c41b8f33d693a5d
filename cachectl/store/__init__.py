"""Bundles, history, locks and the one executor. Nothing here knows a native format."""

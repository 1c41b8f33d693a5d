"""Hooked runs: their settings, logs and reports, and starting one. Hooked processes import this at start-up."""

"""Hooked runs: their settings, logs and reports, and launching one.

Hooked processes import this package at start-up.
"""

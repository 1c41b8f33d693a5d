"""Benchmarks as pytest tests that fail on a regression."""

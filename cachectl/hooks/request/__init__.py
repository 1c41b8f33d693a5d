"""The parts that `serving` uses for one request: its description, the store, locks, and what is logged."""

"""Choosing a tuning's winner with care: which candidates to time, on which GPU, and how often."""

"""Triton's cache of kernels, tunings and launcher modules."""

"""Files of benchmark results."""

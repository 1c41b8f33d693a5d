"""Pages to look at and pass on. Each is one file that loads nothing else."""

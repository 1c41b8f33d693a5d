"""What this machine has: GPUs, shared libraries and mounts."""

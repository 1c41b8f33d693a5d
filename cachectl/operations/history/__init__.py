"""The commands that take, restore, check and expire snapshots and undo records."""

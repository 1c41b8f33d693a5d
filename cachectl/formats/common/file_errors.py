"""Why a database or a file of records cannot be listed."""

from __future__ import annotations


class Unreadable(Exception):
    """A file of this format that is damaged as a whole."""


class BeyondLimit(Unreadable):
    """A file that may be sound, and so is never set aside."""


class Foreign(Exception):
    """A file with the right suffix that belongs to something else."""

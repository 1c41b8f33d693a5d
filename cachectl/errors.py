"""Errors carry their exit code. A message is one line: the cause, then the next step."""


class CachectlError(Exception):
    exit_code = 1


class BadInput(CachectlError):
    """A bundle, archive or file that must not be used. Nothing was changed."""


class NoMatch(CachectlError):
    """A name, id, snapshot or run that selects nothing."""


class UsageError(CachectlError):
    exit_code = 2


class CheckFailed(CachectlError):
    exit_code = 3


class LockTimeout(CachectlError):
    """A lock or a database stayed busy for longer than the caller would wait."""

    exit_code = 11

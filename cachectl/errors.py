"""Errors carry their exit code. A message is one line: the cause, then the next step."""


class CachectlError(Exception):
    exit_code = 1

    def __init__(self, *args: object, advice: str | None = None) -> None:
        """`advice` is the next step. Pass it separately if a caller may want to replace it."""
        super().__init__(*args)
        self.advice = advice

    @property
    def cause(self) -> str:
        return super().__str__()

    def __str__(self) -> str:
        return f"{self.cause}; {self.advice}" if self.advice else self.cause


class BadInput(CachectlError):
    """A bundle, archive or file that must not be used. Nothing was changed."""


class NewerFormat(BadInput):
    """A file written by a later release of cachectl. It is not damaged."""


class NoMatch(CachectlError):
    """A name, id, snapshot or run that selects nothing."""


class UsageError(CachectlError):
    exit_code = 2


class CheckFailed(CachectlError):
    exit_code = 3


class LockTimeout(CachectlError):
    """A lock or a database stayed busy for longer than the caller would wait."""

    exit_code = 11


class Unavailable(CachectlError):
    """A source that cannot be reached or read at the moment."""


class NotFound(Unavailable):
    """A source that does not exist, or that holds nothing usable."""

"""What a kernel is called: the names that find it, and the shortest that tells it from the others."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_LOCALS = "<locals>"


class KernelName(NamedTuple):
    """All but `function` is known only from a hooked run."""

    function: str | None
    module: str | None = None
    qualname: str | None = None
    source: str | None = None  # file:line
    twin: int = 0  # how many definitions of the same name precede it in its factory, as in an if and its else

    @property
    def identity(self) -> tuple[str | None, str | None, int]:
        """What stays the same when the kernel is edited, or its project lies elsewhere."""
        return self._home, self.qualname or self.function, self.twin

    @property
    def _home(self) -> str | None:
        """Its module. Every script is the module `__main__`, so there the file's name stands in."""
        if self.module == "__main__" and self.source:
            return os.path.basename(self.source.rpartition(":")[0]).removesuffix(".py")
        return self.module

    @property
    def _functions(self) -> list[str]:
        """The enclosing functions and classes, then its own name."""
        return [
            part for part in (self.qualname or self.function or "").split(".") if part not in (_LOCALS, "")
        ]

    @property
    def nested(self) -> str:
        """As in `make_scale._func`."""
        return ".".join(self._functions) or "?"

    def may_be(self, other: KernelName) -> bool:
        """False only where the two are known to be different kernels."""
        if self.qualname and other.qualname and bool(self.source) == bool(other.source):
            return self.identity == other.identity
        return (
            self.qualname == other.qualname
            if self.qualname and other.qualname
            else self.function == other.function
        )

    def is_in(self, module: str) -> bool:
        """Whether this is the name of its module, or a dotted tail of that."""
        return module in _tails((self._home or "").split(".")) and bool(module)

    def plain_names(self) -> set[str]:
        return {*self._functions, *filter(None, [self.function])}

    def qualified_names(self) -> set[str]:
        """Every dotted tail that ends in it or in an enclosing function, and its place in its file."""
        if not self.qualname:
            return set()
        names = {f"{self.module}::{self.qualname}", *self._from_short_to_long()}
        for module in {self.module, self._home}:
            for inner in (self._functions, self.qualname.split(".")):
                for end in range(1, len(inner) + 1):
                    names.update(_tails([*(module or "").split("."), *inner[:end]]))
        return names | set(_tails(self.source.split("/"), "/") if self.source else ())

    def _from_short_to_long(self) -> list[str]:
        """The last ones have the line, which alone tells twins apart."""
        home = self._home.split(".") if self._home else []
        tails = list(_tails([*home, *self._functions])) if self.qualname else [self.function or "?"]
        line = self.source and self.source.rpartition(":")[2]
        return tails + [f"{tail}:{line}" for tail in tails if line]


def _tails(parts: list[str], separator: str = ".") -> Iterator[str]:
    return (separator.join(parts[start:]) for start in reversed(range(len(parts))))


def short_names(kernels: Iterable[KernelName]) -> dict[KernelName, str]:
    """For each, the shortest name that no other kernel among them has. A selector takes any of these."""
    names = {kernel: kernel._from_short_to_long() for kernel in set(kernels)}
    owners = {(name, kernel.identity) for kernel, own in names.items() if kernel.source for name in own}
    # One whose file is unknown may be any of its namesakes, so it counts only against others like it.
    unplaced = {(name, kernel.identity) for kernel, own in names.items() if not kernel.source for name in own}
    counts = [Counter(name for name, _ in pairs) for pairs in (unplaced, owners)]
    return {
        kernel: next((name for name in own if counts[bool(kernel.source)][name] == 1), own[-1])
        for kernel, own in names.items()
    }

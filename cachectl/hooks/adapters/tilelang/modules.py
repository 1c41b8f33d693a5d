"""Reaching tilelang's modules."""

import sys
from typing import Any


def module(name: str = "") -> Any:
    """Attributes such as `tilelang.jit` hide the modules of the same name."""
    return sys.modules[f"tilelang.{name}".rstrip(".")]

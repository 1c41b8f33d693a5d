"""One kernel under two keys, when torch.compile has switched to its own `ptxas`.

Triton asks `ptxas` for its version once, and puts that into every key. The program's process asks before the
switch, and Inductor's workers after it. Which of them looks a kernel up depends on how soon the workers start,
so a warm run would compile again what a worker built in the cold one.
"""

from __future__ import annotations

import hashlib
import os
import subprocess
from functools import cache

import triton

from cachectl.formats.triton import SWITCHED_PTXAS
from cachectl.hooks.adapters.triton import KERNEL_KEY
from cachectl.hooks.adapters.triton.kernels import KernelCall
from cachectl.hooks.serve.context import context
from cachectl.hooks.serve.probes import is_asked_for


def cache_key(own: str) -> str:
    """The text for Triton to hash: its own, unless only the other version's key is cached."""
    call = context.call
    if not isinstance(call, KernelCall) or call.is_building or is_asked_for(KERNEL_KEY) or _is_cached(own):
        return own
    versions = _versions(os.environ[SWITCHED_PTXAS])
    for used, unused in (versions, versions[::-1]):
        if used != unused and used in own:
            other = own.replace(used, unused)
            if _is_cached(other):
                return other
            call.request.other_keys = [_directory_name(other)]
    return own


@cache
def _versions(switched: str) -> tuple[str, str]:
    knob = vars(type(triton.knobs.nvidia))["ptxas"]
    default = getattr(knob, "default_path", None) or knob.default()  # the latter in 3.4
    first, second = (subprocess.check_output([path, "--version"], text=True) for path in (default, switched))
    return first, second


def _directory_name(key: str) -> str:
    return str(triton.runtime.cache._base32(hashlib.sha256(os.fsencode(key)).hexdigest()))


def _is_cached(key: str) -> bool:
    """A lookup that misses leaves an empty directory."""
    directory = os.path.join(triton.knobs.cache.dir, _directory_name(key))
    return os.path.isdir(directory) and any(name.startswith("__grp__") for name in os.listdir(directory))

"""What Inductor's choices are called in a file of recorded configs.

A name leaves out the compiler's build and the device, so that a pin survives another Triton or machine.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from cachectl.hooks.serve.tuning import RecordName, record_key
from cachectl.model.private_texts import digest_of, screened_record_name

OF_ANY, OF_KERNELS, OF_GRAPHS = "inductor", "inductor::", "inductor.graph::"  # how the names start

# The fields of `inductor_meta` that limit which configs are valid, as `min_split_scan_rblock` does.
_LIMITS = re.compile("block|split|grid|deterministic", re.IGNORECASE)
_OF_THIS_BUILD = re.compile(r"'backend_hash': '\w*'|DeviceProperties\(.*?\)|(?<=device=')\w+:\d+")


def record_name(kernel: str, key: list[Any], candidates: str = "") -> RecordName:
    return RecordName(kernel, kernel, screened_record_name(kernel, record_key(key))[1], candidates)


def name_of_kernel(tuner: Any) -> RecordName:
    """The key holds all that decides whether a config is valid for the kernel."""
    meta, compiled_for = tuner.inductor_meta, tuner.triton_meta
    limits = {name: value for name, value in meta.items() if value and _LIMITS.search(name)}
    if compiled_for.get("launch_cooperative_grid"):  # all its blocks must fit the GPU at once
        limits["sm_count"] = tuner.device_props.multi_processor_count
    is_users = tuner.heuristic_type.name == "USER_AUTOTUNE"  # only its own configs are ever pinned
    call = [compiled_for["signature"], compiled_for["constants"], {} if is_users else limits]
    key = [
        *(tuner.size_hints or {}).values(),
        tuner.fn.src,
        [sorted(map(str, each.items())) for each in call],
    ]
    return record_name(OF_KERNELS + meta.get("kernel_name", tuner.fn.__name__), key)


def digest_of_source(path: str) -> str:
    """For the file of a kernel that is only timed. What follows its arguments names the device."""
    try:
        text = Path(path).read_text(errors="replace")
    except FileNotFoundError:  # it was pruned, and Inductor still has it in memory
        text = Path(path).name
    return digest_of(_OF_THIS_BUILD.sub("", text.partition("\ndef call(")[0]))

"""As much of a GPU as importing FlagGems, and asking for the model's name, take."""

import contextlib
import os
from types import SimpleNamespace

import meter

SM_COUNT = 132


def properties(device=None):
    name = meter.options.gpu_name
    return SimpleNamespace(name=name, uuid=name, major=9, minor=0, multi_processor_count=SM_COUNT)


def install_nvidia_smi():
    os.environ["PATH"] = os.pathsep.join([os.path.join(os.path.dirname(__file__), "bin"), os.environ["PATH"]])


def install():
    import torch

    install_nvidia_smi()
    os.environ["GEMS_VENDOR"] = "nvidia"
    vars(torch.cuda).update(
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda device: contextlib.nullcontext(),
        get_device_name=lambda device=None: properties().name,
        get_device_capability=lambda device=None: (9, 0),
        get_device_properties=properties,
    )

import shutil
import subprocess

import pytest


def _has_gpu():
    tool = shutil.which("nvidia-smi")
    return bool(tool) and "GPU " in subprocess.run([tool, "-L"], capture_output=True, text=True).stdout


@pytest.fixture(scope="session")
def real_gpu():
    if not _has_gpu():
        pytest.skip("needs an NVIDIA GPU")

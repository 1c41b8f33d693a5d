"""Programs from scripts/install-test-tools."""

import os
import shutil
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[2]


def tool(name):
    found = shutil.which(name, path=PROJECT / ".tools/bin") or shutil.which(name)
    if found:
        return found
    give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    return give_up(f"{name} is not installed: run scripts/install-test-tools")

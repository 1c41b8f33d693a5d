"""Programs from scripts/install-test-tools."""

import os
import shutil

import pytest

from tests.support import REPOSITORY


def tool(name, advice="run scripts/install-test-tools"):
    found = shutil.which(name, path=REPOSITORY / ".tools/bin") or shutil.which(name)
    if found:
        return found
    give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    return give_up(f"{name} is not installed: {advice}")

import shutil
import subprocess

import pytest

from tests.fleet.tools import tool
from tests.support import REPOSITORY


def test_without_micromamba_the_installer_says_so_and_succeeds(tmp_path):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "dirname").symlink_to(shutil.which("dirname"))
    script = shutil.copy(REPOSITORY / "scripts/install-test-tools", tmp_path / "scripts")
    done = subprocess.run([script], env={"PATH": str(tmp_path)}, capture_output=True, text=True, check=True)
    assert done.stderr.endswith("will be skipped: seaweedfs actionlint\n")


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("true", pytest.fail)])
def test_a_missing_tool_skips_except_in_ci(ci, outcome, monkeypatch):
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception)) as raised:
        tool("no-such-tool")
    assert raised.type is outcome.Exception

"""An installed cachectl does the main job outside the checkout, and its hooks start."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support import REPOSITORY, tree

pytestmark = pytest.mark.slow
# pip's settings may lie in the real home directory, which the tests hide.
PIP_ENVIRONMENT = dict(os.environ)


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments):
    run(sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps", env=PIP_ENVIRONMENT)


def built_wheel(directory):
    pip("wheel", "--wheel-dir", directory, REPOSITORY)
    (wheel,) = directory.glob("*.whl")
    return wheel


def git_address(directory):
    """A new repository of the package and the top-level files, so that uncommitted changes count too."""
    shutil.copytree(REPOSITORY / "cachectl", directory / "cachectl")
    for path in REPOSITORY.iterdir():
        if path.is_file() and path.name != ".git":
            shutil.copy(path, directory)
    git = ["git", "-C", directory, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run(*git, *arguments)
    return f"git+{directory.as_uri()}"


@pytest.mark.parametrize("source", [built_wheel, git_address])
def test_an_installation_runs_the_demo_and_leaves_the_user_alone(source, tmp_path, private_home):
    prefix = tmp_path / "venv"
    venv.create(prefix, symlinks=True)
    pip("--python", prefix / "bin/python", "install", "--no-compile", source(tmp_path / "source"))
    # Dependencies are borrowed, to save their download. A path in a .pth file does not start the .pth files
    # that lie there, so the checkout's editable installation stays out.
    (packages,) = prefix.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))

    (temporary := tmp_path / "tmp").mkdir()
    variables = {
        "PATH": f"{prefix / 'bin'}:{os.defpath}",
        "HOME": private_home,
        "TMPDIR": temporary,
        "CACHECTL_ROOT": private_home / "root",
        "XDG_CACHE_HOME": private_home / "cache",
    }
    outside = {"cwd": private_home, "env": {name: str(value) for name, value in variables.items()}}
    shown = run(REPOSITORY / "scripts/demo", **outside)
    for line in ("Exported 73 entries", "Added 73 entries", "Removed 5 entries", "73 the same"):
        assert line in shown
    assert tree(private_home, own_files=True) == tree(temporary, own_files=True) == {}

    hooks = "import cachectl.hooks as hooks; print(hooks.__file__, *hooks.installed_modes())"
    file, mode = run("cachectl", "run", "--", "python", "-c", hooks, **outside).split()[:2]
    assert Path(file).is_relative_to(packages) and mode == "track"

    run("cachectl", "report", "--html", "run.html", **outside)  # its templates are no Python files
    assert "prefers-color-scheme" in (private_home / "run.html").read_text()

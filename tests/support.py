"""Helpers that the tests share. The fixtures built on them are in `conftest.py`."""

import contextlib
import io
import json
import os
import sqlite3
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from cachectl import Store
from cachectl.cli import main

REPOSITORY = Path(__file__).parent.parent
FIXTURES = REPOSITORY / "fixtures"
COMMAND = [sys.executable, "-m", "cachectl"]


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not strict JSON")

        return json.loads(self.out, parse_constant=refuse)


def cachectl(*arguments, code=0):
    """Run the command line in this process, and require an exit code unless `code` is None."""
    out, err = io.TextIOWrapper(io.BytesIO(), encoding="utf-8"), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        actual = main([str(argument) for argument in arguments])
    outcome = Outcome(actual, out.buffer.getvalue().decode(errors="replace"), err.getvalue())
    assert "unexpected" not in outcome.err.partition(":")[2][:12], outcome.err
    assert code in (None, actual), outcome
    return outcome


def spawn(*arguments, **options):
    """Start the command line as a process of its own."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL, "text": True}
    return subprocess.Popen([*COMMAND, *map(str, arguments)], **pipes | options)


def tree(root, own_files=False):
    """Every path below `root` with its bytes. `own_files` includes what cachectl keeps in `.cachectl`."""
    return {
        str(path.relative_to(root)): path.read_bytes() if path.is_file() else None
        for path in Path(root).rglob("*")
        if own_files or ".cachectl" not in path.relative_to(root).parts
    }


def digests(root, state="live"):
    """Each entry's exact digest, by id."""
    with Store(root).open(state) as opened:
        return {entry.id: entry.digest for entry, _ in opened.read(opened.entries())}


def one(root, kind, name=None, **fields):
    """The first entry of a kind, in key order, that has this name and these fields."""
    entries = sorted(Store(root).ls(name), key=lambda entry: entry.key)
    return next(e for e in entries if e.kind == kind and all(getattr(e, k) == v for k, v in fields.items()))


def database_of(root):
    return next(Path(root).glob("flaggems/config_cache/*.db"))


def sql(path, statement, *parameters):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement, parameters).fetchall()


def age(path, seconds):
    """Make a file or a tree look older."""
    for each in [Path(path), *Path(path).rglob("*")]:
        modified = each.lstat().st_mtime - seconds
        os.utime(each, (modified, modified), follow_symlinks=False)


def in_child(action):
    """Run `action` in a forked process. Returns its JSON result, or None if it was killed."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            try:
                result = {"value": action()}
            except BaseException as error:
                result = {"error": repr(error)}
            with open(writer, "w") as pipe:
                json.dump(result, pipe)
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        result = json.loads(pipe.read() or "{}")
    os.waitpid(pid, 0)
    assert "error" not in result, result["error"]
    return result.get("value")

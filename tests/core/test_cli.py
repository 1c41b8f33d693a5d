import json
import os
import pty
import re
import shutil
import subprocess
import sys

import pytest

from cachectl import Selector, Store
from cachectl.store import facts
from tests.support import COMMAND, REPOSITORY, age, cachectl, database_of, one, spawn, tree

CONTRACT = "id kind key name function signature producer arch gpu config latency_ms size files path"
CONTRACT += " created last_used state"


def test_ls_prints_what_the_api_gives(root):
    odd = {"function": 'a"\\é', "arguments": "", "last_used": 5, "contended": 1, "validated": False}
    facts.record(Store(root).locations.cache("triton"), [(one(root, "triton-autotune"), odd)])
    (root / "recorded/x.json").write_text('{"m::k": {"[]": {"kwargs": {"A": NaN}}, "[1]": 5, "[2]": {}}}')
    printed = cachectl("ls", "--root", root, "--json", "--sort", "id").json
    assert printed == [entry.to_json() for entry in sorted(Store(root).ls())]


def test_ls_has_the_contracts_fields(root):
    for entry in cachectl("ls", "--root", root, "--json").json:
        assert entry.keys() >= set(CONTRACT.split())
        assert entry["created"] is None or entry["created"].endswith("Z")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["scale_rows"], 5),
        (["*mm_kernel*", "--kind", "flaggems"], 8),
        (["--kind", "triton", "--kind", "recorded-config"], 18),
        (["--producer", "tilelang 0.1.16"], 39),
        (["--producer", "tilelang 0.1.1"], 0),
        (["--arch", "sm_90"], 43),
        (["--arch", "sm_90a"], 39),
        (["--gpu", "H200"], 16),
        (["--gpu", "H20"], 0),
        (["--config", "bm=64", "--config", "bn=128"], 1),
        (["--older-than", "0s"], 47),  # rows have no age
        (["--limit", "3"], 3),
    ],
)
def test_selectors(corpus, arguments, expected):
    assert len(cachectl("ls", "--root", corpus / "gpu", "--json", *arguments).json) == expected


def test_an_id_prefix_selects_but_a_name_wins(root):
    entry = one(root, "triton-kernel")
    assert Store(root).ls(entry.id[:8]) == [entry]
    assert Store(root).ls(entry.id[:7]) == []
    (root / "recorded/x.json").write_text(json.dumps({f"m::{entry.id[:8]}": {"[]": {"kwargs": {}}}}))
    assert [found.kind for found in Store(root).ls(entry.id[:8])] == ["recorded-config"]


def test_sorting_and_grouping(root):
    sizes = [entry["size"] for entry in cachectl("ls", "--root", root, "--sort", "size", "--json").json]
    assert sizes == sorted(sizes, reverse=True)
    groups = cachectl("ls", "--root", root, "--group-by", "family", "--json").json
    assert {group["family"]: group["entries"] for group in groups} == {
        "tilelang": 39,
        "triton": 8,
        "flaggems": 16,
        "recorded": 10,
    }


@pytest.mark.slow
def test_every_kind_of_state(root, bundle):
    cachectl("snapshot", "saved", "--root", root)
    states = {
        "saved": 73,
        bundle: 73,
        root: 73,
        root / "tilelang": 39,
        root / "triton": 8,
        root / "flaggems": 16,
    }
    for state, expected in (states | {database_of(root): 16, root / "recorded/blas.json": 10}).items():
        assert len(cachectl("ls", "--root", root, "--in", state, "--json").json) == expected
    assert "saved" in cachectl("ls", "--root", root, "--in", "savd", code=1).err


def test_the_users_own_caches_are_found(root, private_home, monkeypatch):
    for family, default in (
        ("tilelang", ".tilelang/cache"),
        ("triton", ".triton/cache"),
        ("flaggems", ".flaggems"),
    ):
        shutil.copytree(root / family, private_home / default)
    assert len(cachectl("ls", "--json").json) == 63
    monkeypatch.setenv("TRITON_HOME", str(root / "nothing"))
    monkeypatch.setenv("FLAGGEMS_PERF_AUTOTUNE_REPLAY_DIR", str(root / "recorded"))
    caches = {
        cache["name"]: (cache["source"], cache["entries"])
        for cache in cachectl("status", "--json").json["caches"]
    }
    assert caches["triton"] == ("TRITON_HOME", 0) and caches["tilelang"] == ("default", 39)
    assert caches["recorded"][1] == 10
    monkeypatch.setenv("CACHECTL_ROOT", str(root))
    assert len(cachectl("ls", "--json").json) == 73


def test_a_database_server_is_left_out_and_its_password_unsaid(monkeypatch, bundle):
    monkeypatch.setenv("FLAGGEMS_DB_URL", "postgresql://me:hunter2@localhost/tunings")
    for arguments in (["status"], ["env"], ["import", bundle]):
        outcome = cachectl(*arguments)
        assert "hunter2" not in outcome.out + outcome.err
    assert "Skipped 16 entries: FLAGGEMS_DB_URL is not an SQLite file" in outcome.out


def test_show_gives_candidates_margin_related_and_files(root):
    tuning = one(root, "triton-autotune", signature="65536, 3 x float32")
    assert "0.3% ahead of the next" in cachectl("show", tuning.id[:8], "--root", root).out
    config = cachectl("show", one(root, "flaggems-config", "bmm_kernel").id, "--root", root, "--json").json
    assert len(config["candidates"]) == 12 and config["candidates"][0]["config"] == config["config"]
    tuning = one(root, "tilelang-autotune")
    related = cachectl("show", tuning.id, "--root", root, "--json").json["related"]
    assert sorted(entry["kind"] for entry in related) == ["tilelang-binary", "tilelang-kernel"]
    printed = cachectl("show", tuning.id, "--root", root, "--file", "device_kernel.cu").out
    assert printed == (root / "tilelang" / tuning.key / "device_kernel.cu").read_text()
    assert "best_config.json" in cachectl("show", tuning.id, "--root", root, "--file", "../x", code=1).err


def test_env_survives_the_shell(tmp_path):
    root = tmp_path / "a b'$(touch pwned)"
    script = (
        cachectl("env", "--root", root).out
        + 'echo "$TRITON_CACHE_DIR $CACHECTL_MODE ${FLAGGEMS_DB_URL-unset}"'
    )
    env = os.environ | {"FLAGGEMS_DB_URL": "x"}
    assert (
        subprocess.check_output(["sh", "-c", script], cwd=tmp_path, env=env, text=True)
        == f"{root}/triton track unset\n"
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_everything_fits_80_columns(root, corpus, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    cachectl("snapshot", "first", "-m", "a long message " * 9, "--root", root)
    config = one(root, "flaggems-config", "mm_kernel_general_host_tma")
    commands = [["status"], ["ls"], ["show", config.id], ["log"], ["verify"], ["invalidate", "-n", "*"]]
    for arguments in [*commands, ["diff", corpus / "gpu-contended"], ["ls", "--group-by", "signature"]]:
        assert max(map(len, cachectl(*arguments, "--root", root, code=None).out.splitlines())) <= 80


def test_a_note_in_a_log_stays_one_line(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    assert (
        cachectl("ls", "--root", tmp_path / "typo").err == f"note: the root {tmp_path}/typo does not exist\n"
    )


def on_a_terminal(*arguments, typed="", **env):
    ours, theirs = pty.openpty()
    child = spawn(
        *arguments, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"} | env
    )
    os.close(theirs)
    os.write(ours, typed.encode())
    screen = b""
    with pytest.raises(OSError):  # the end of a terminal's output
        while True:
            screen += os.read(ours, 65536)
    os.close(ours)
    return child.wait(), screen.decode()


@pytest.mark.slow
def test_names_stay_text(root):
    name = "[bold]x[/bold]\x1b]0;title\x07|`@all`<b>"
    (root / "recorded/x.json").write_text(json.dumps({f"m::{name}": {"[]": {"kwargs": {name: name}}}}))
    assert "\x1b[1m" in on_a_terminal("ls", "--root", root)[1]
    code, screen = on_a_terminal("ls", "--root", root, NO_COLOR="1")
    assert code == 0 and "\x1b" not in screen and "[bold]x[/bold]\\x1b]0;title\\x07" in screen
    assert "\x1b" not in cachectl("ls", "--shapes", "--root", root).out
    markdown = cachectl("diff", root / "recorded/blas.json", root / "recorded/x.json", "--markdown").out
    assert "| `` [bold]x[/bold]\\x1b]0;title\\x07\\|`@all`<b> `` |" in markdown
    assert "\x1b" not in cachectl("invalidate", "[bold]x", "--root", root, code=1).err


@pytest.mark.slow
def test_invalidate_asks_when_a_name_covers_different_kernels(root):
    code, screen = on_a_terminal("invalidate", "main", "--root", root, typed="n\n")
    assert code == 1 and "different kernels" in screen and len(Store(root).ls("main")) == 34
    assert on_a_terminal("invalidate", "main", "--root", root, typed="y\n")[0] == 0
    assert Store(root).ls("main") == []
    assert (
        on_a_terminal("invalidate", "scale_rows", "--root", root, typed="n\n")[0] == 0
    )  # one kernel, two shapes


@pytest.mark.parametrize(
    "arguments",
    [
        ["ls", "--nonsense"],
        ["lss"],
        ["show"],
        ["ls", "--kind", "cuda"],
        ["ls", "--older-than", "30"],
        ["ls", "--config", "BLOCK"],
        ["export", "--to", "csv"],
        ["invalidate"],
        ["prune", "--whole-store", "-y"],
        ["show"],
        ["prune", "--max-size", "lots"],
        ["diff", "live", "--threshold", "15"],
        ["snapshot", "../x"],
        ["lock"],
    ],
    ids=" ".join,
)
def test_usage_errors_are_one_line_and_exit_2(arguments):
    outcome = cachectl(*arguments, code=2)
    assert outcome.out == "" and outcome.err.count("\n") == 1


def test_likely_mistakes_get_a_hint(root, bundle, tmp_path):
    assert "does not exist" in cachectl("ls", "--root", tmp_path / "typo").err
    assert "--in" in cachectl("ls", "--root", root / "triton").err
    assert "--in" in cachectl("ls", bundle, "--root", root).err
    assert "did you mean vector_add" in cachectl("ls", "vector", "--root", root).err
    assert "8 digits" in cachectl("show", "1a2b", "--root", root, code=1).err
    assert "--name vector_add" in cachectl("diff", bundle, "vector_add", code=1).err
    assert "cachectl log" in cachectl("snapshot", "list", code=2).err
    assert len(cachectl("--root", root, "ls", "--json").json) == 73
    assert cachectl("help", "ls").out == cachectl("ls", "--help").out


def test_an_empty_export_never_replaces_a_bundle(bundle, tmp_path):
    good = shutil.copy(bundle, tmp_path)
    cachectl("export", "-o", good, code=1)
    assert len(Store().ls(state=good)) == 73
    cachectl("export", "-o", tmp_path / "empty.parquet")
    assert Store().ls(state=tmp_path / "empty.parquet") == []


def test_a_hooks_word_on_the_compiler_fills_the_gap(root):
    facts.record(
        Store(root).locations.cache("triton"), [(e, {"producer": "triton 3.5.0"}) for e in Store(root).ls()]
    )
    assert [entry.kind for entry in Store(root).ls(Selector(producer="triton 3.5"))] == [
        "triton-autotune"
    ] * 2


@pytest.mark.slow
def test_a_closed_pipe_is_no_error(root):
    child = spawn("ls", "--root", root, "--json")
    child.stdout.close()
    assert (child.stderr.read(), child.wait()) == ("", 141)


@pytest.mark.slow
def test_closed_and_full_streams(root, tmp_path):
    def run(redirection, *arguments):
        command = ["sh", "-c", f'"$@" {redirection}', "sh", *COMMAND, *arguments, "--root", root]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    code, _, notes = run(">&- <&-", "invalidate", "scale_rows")
    assert code == 0 and "error" not in notes and Store(root).ls("scale_rows") == []
    for redirection in ("2>&-", "2>/dev/full"):  # with a note to print
        assert run(redirection, "ls", "scale_rows", "--json") == (0, "[]\n", "")
    code, _, error = run(">/dev/full", "ls", "--json")
    assert code == 1 and error.startswith("error: ") and error.count("\n") == 1 and "No space" in error


@pytest.mark.parametrize("arguments", [["ls"], ["ls", "main", "--kind", "tilelang"]])
def test_looking_loads_no_framework_and_no_pyarrow(root, arguments):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments, "--root", root]
    loaded = {
        line.split("|")[-1].strip()
        for line in subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    }
    assert "typer" in loaded and not loaded & {
        "torch",
        "tilelang",
        "triton",
        "pyarrow",
        "requests",
        "pickle",
        "pydantic",
    }


def test_a_missing_root_is_empty_and_stays_missing(tmp_path):
    assert cachectl("ls", "--root", tmp_path / "none", "--json").json == []
    for command in ("status", "verify", "log", "prune"):
        cachectl(command, "--root", tmp_path / "none", code=int(command == "verify"))
    assert tree(tmp_path) == {}


@pytest.mark.slow
def test_facts_belong_to_the_contents_and_travel(root, tmp_path):
    store, tuning = Store(root), one(root, "tilelang-autotune")
    seen = {
        "function": "gemm",
        "arguments": "2048, 2048",
        "gpu": "NVIDIA H200",
        "last_used": 1e9,
        "contended": True,
    }
    facts.record(store.locations.cache("tilelang"), [(tuning, seen)])
    age(root / "tilelang", 86400)
    store.export(tmp_path / "b.parquet")
    Store(tmp_path / "other").import_(tmp_path / "b.parquet")
    (moved,) = Store(tmp_path / "other").ls(Selector("gemm", gpu="H200"))
    assert (moved.label, moved.last_used, moved.fact("contended")) == ("gemm(2048, 2048)", 1e9, True)
    assert moved.created == pytest.approx(tuning.created - 86400, abs=0.001)
    (root / "tilelang" / tuning.key / "best_config.json").write_text('{"bm": 1}')
    assert store.ls("gemm") == []


def test_env_turns_the_hooks_on_and_tritons_switch_only_where_they_guard_it(monkeypatch):
    monkeypatch.setattr("cachectl.formats.installed.installed_version", lambda spec: "3.6.0")
    assert (
        cachectl("env", "--json").json.items()
        >= {"CACHECTL_MODE": "track", "TRITON_CACHE_AUTOTUNING": "1"}.items()
    )
    monkeypatch.setattr("cachectl.formats.installed.installed_version", lambda spec: None)
    monkeypatch.setenv("CACHECTL_MODE", "replay")
    outcome = cachectl("env", "--json")
    assert outcome.json["CACHECTL_MODE"] == "replay" and "TRITON_CACHE_AUTOTUNING" not in outcome.json
    assert "not installed beside" in outcome.err


def test_help_lists_every_command_once_under_its_job():
    text = cachectl("--help").out
    sections = re.findall(r"^(\w[\w ]+):\n((?:  .*\n)+)", text[text.index("Look at") :], re.MULTILINE)
    groups = {title: re.findall(r"^  (\w+)  ", rows, re.MULTILINE) for title, rows in sections}
    assert len(groups) == 5 and groups["Share"] == ["export", "import", "seed", "push", "pull"]
    listed = sorted(name for names in groups.values() for name in names)
    modules = {path.stem.rstrip("_") for path in (REPOSITORY / "cachectl/cli/commands").glob("[a-z]*.py")}
    assert listed == sorted(modules | {"seed", "pull"}) and "..." not in text.partition("\n")[2]

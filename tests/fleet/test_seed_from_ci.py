import hashlib
import io
import os
import signal
import threading
import zipfile

import pytest

from cachectl import Store
from tests.fleet.roots import tuned, winner
from tests.fleet.servers import Reply
from tests.support import cachectl, digests, spawn, tree

pytestmark = pytest.mark.usefixtures("machine")

GITHUB = ("seed", "github:acme/kernels", "--artifact", "kernel-cache")
GITLAB = ("seed", "gitlab:acme/gpu/kernels", "--artifact", "warm cache")


def zipped(path):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.write(path, "kernel-cache.parquet")
    return buffer.getvalue()


@pytest.fixture
def artifact(tmp_path):
    """The artifact of a run whose winner was `block`."""

    def make(block):
        Store(tuned(tmp_path / f"run-{block}", block)).export(tmp_path / "export.parquet")
        return zipped(tmp_path / "export.parquet")

    return make


@pytest.fixture(autouse=True)
def here(private_home, tmp_path, monkeypatch):
    monkeypatch.setenv("CACHECTL_ROOT", str(tmp_path / "here"))
    return tmp_path / "here"


def test_github_takes_the_newest_usable_artifact_of_our_own(github, artifact, here):
    wrong = artifact(64)
    github.upload(wrong, day=28, expired=True)
    github.upload(wrong, day=27, fork=True)
    github.upload(wrong, day=26, conclusion="failure")
    github.upload(wrong, day=25, gone=True)
    for _ in range(100):
        github.upload(wrong, day=1)
    good = github.upload(artifact(128), day=20)

    outcome = cachectl(*GITHUB, "--branch", "main")

    assert winner(here) == 128
    assert f"run {good['id']} on main, commit {good['head_sha']}" in outcome.out
    assert good["head_sha"] in cachectl("log").out
    assert any(request.query.get("page") == "2" for request in github.requests)


@pytest.mark.slow
def test_gitlab_takes_the_newest_usable_artifact_of_our_own(gitlab, artifact, here):
    wrong = artifact(64)
    gitlab.upload(wrong)
    good = gitlab.upload(artifact(128))
    for _ in range(100):
        gitlab.upload(wrong, job="lint")
    gitlab.upload(None)
    gitlab.upload(wrong, status="failed")
    gitlab.upload(wrong, merge_from=8)

    (source,) = cachectl(*GITLAB, "--json").json["sources"]

    assert winner(here) == 128
    assert f"pipeline {good['id']} on main, commit {good['sha']}" in source


@pytest.mark.slow
def test_no_token_reaches_the_storage_host_or_a_log(github, gitlab, storage, bundle, here):
    github.upload(zipped(bundle), day=1)
    gitlab.upload(zipped(bundle))
    for command in (GITHUB, GITLAB):
        storage.interruptions = [Reply(503)]
        outcome = cachectl(*command)
        assert "trying again" in outcome.err
        assert "must-stay-secret" not in outcome.out + outcome.err

    assert digests(here) == digests(here, bundle)
    assert len(storage.requests) == 4
    assert not any(request.has_token for request in storage.requests)
    assert not any(b"must-stay-secret" in (data or b"") for data in tree(here, own_files=True).values())


@pytest.mark.parametrize(
    ("fault", "message"),
    [("cut", "was cut short"), ("digest", "has the SHA-256 digest"), ("garbage", "artifact kernel-cache")],
)
@pytest.mark.slow
def test_a_bad_body_leaves_the_store_unchanged(github, storage, artifact, here, fault, message):
    cachectl("seed", tuned(here.parent / "before", 256))
    before, data = (tree(here), Store().log()), artifact(128)
    if fault == "cut":
        github.upload(data, day=1)
        storage.interruptions = [Reply(body=data, cut_at=len(data) // 2)] * 4
    elif fault == "digest":
        github.upload(data, day=1, digest="sha256:" + "0" * 64)
    else:
        github.upload(data[: len(data) // 2], day=1, digest=None)

    outcome = cachectl(*GITHUB, "--on-conflict", "replace", code=1)

    assert message in outcome.err.splitlines()[-1]
    assert "must-stay-secret" not in outcome.err
    assert (tree(here), Store().log()) == before


@pytest.mark.parametrize("service", ["github", "gitlab"])
@pytest.mark.parametrize(
    ("trouble", "message", "retries"),
    [
        (None, "no artifact", 0),
        (Reply(429, headers={"Retry-After": 5}), "has hit its rate limit", 3),
        (Reply(429, headers={"Retry-After": 3600}), "has hit its rate limit, for 3600 s", 0),
        (Reply(502), "is failing (HTTP 502)", 3),
        ("closed", "cannot reach 127.0.0.1", 3),
    ],
)
def test_each_trouble_has_its_message_and_may_go_cold(
    request, service, trouble, message, retries, pauses, here
):
    server, command = request.getfixturevalue(service), GITHUB if service == "github" else GITLAB
    if trouble == "closed":
        server.close()
    elif trouble:
        server.answer = lambda request: trouble

    assert message in cachectl(*command, code=1).err.splitlines()[-1]
    assert len(pauses) == retries

    cold = cachectl(*command, "--optional", "--json")
    assert (cold.json["added"], cold.json["sources"]) == (0, [])
    assert message in cold.err.splitlines()[-1] and cold.err.endswith("going on cold\n")
    assert not here.exists()


def test_optional_takes_the_sources_that_are_there(github, tmp_path, here):
    outcome = cachectl(*GITHUB, tmp_path / "absent", tuned(tmp_path / "there", 64), "--optional")
    assert winner(here) == 64
    assert outcome.err.count("going on without it") == 2


def test_optional_does_not_hide_a_wrong_digest(github, artifact):
    github.upload(artifact(64), day=1, digest="sha256:" + "0" * 64)
    assert "SHA-256" in cachectl(*GITHUB, "--optional", code=1).err


def test_an_artifact_may_arrive_bare(github, tmp_path, here):
    Store(tuned(tmp_path / "run", 64)).export(tmp_path / "bare")
    github.upload((tmp_path / "bare").read_bytes(), day=1)
    Store().seed("github:acme/kernels", artifact="kernel-cache")
    assert winner(here) == 64


def test_a_url_is_a_source_and_a_state(web, artifact, here):
    data = web.files["/cache"] = artifact(128)
    url = f"{web.url}/cache?sig=must-stay-secret"
    assert len(cachectl("ls", "--in", url, "--json").json) == 1
    cachectl("seed", url, "--sha256", "0" * 64, code=1)
    assert not here.exists()
    cachectl("seed", url, "--sha256", hashlib.sha256(data).hexdigest())
    assert winner(here) == 128
    cachectl("undo")
    cachectl("import", url)
    log = cachectl("log", "--json").out
    assert log.count(f"{web.url}/cache") >= 2 and "must-stay-secret" not in log


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_terminated_seed_leaves_no_archive_or_download(web, artifact, tmp_path, number):
    (tmp_path / "cache.zip").write_bytes(artifact(64))
    (tmp_path / "tmp").mkdir()
    asked, over = threading.Event(), threading.Event()
    web.answer = lambda request: asked.set() or (over.wait(60) and Reply(404))
    child = spawn(
        *("seed", tmp_path / "cache.zip", f"{web.url}/slow"),
        env=os.environ | {"TMPDIR": str(tmp_path / "tmp")},
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    )
    assert asked.wait(60) and len(list((tmp_path / "tmp").iterdir())) == 2
    child.send_signal(number)
    child.send_signal(number)
    error = child.communicate(timeout=60)[1]
    over.set()
    assert (child.returncode, tree(tmp_path / "tmp")) == (-number, {}) and "Traceback" not in error


def test_sha256_checks_a_local_file_too(bundle):
    assert "SHA-256" in cachectl("seed", bundle, "--sha256", "0" * 64, code=1).err
    digest = hashlib.sha256(bundle.read_bytes()).hexdigest()
    assert cachectl("seed", bundle, "--sha256", digest, "-n", "--json").json["added"] == 73


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["github:acme/kernels"], "--artifact NAME"),
        (["github:acme", "--artifact", "a"], "github:OWNER/REPO"),
        (["github:acme/..", "--artifact", "a"], "github:OWNER/REPO"),
        (["gitlab:", "--artifact", "a"], "CI_PROJECT_PATH"),
        (["a.zip", "--branch", "main"], "need a source such as"),
        (["a.zip", "--sha256", "abc"], "64 hex digits"),
        (["a.zip", "--arch", "hopper"], "like sm_90"),
        (["a.zip", "--gpu", ""], "is empty"),
        (["ftp://127.0.0.1:1/a.zip"], "s3://BUCKET/PATH"),
    ],
)
def test_optional_hides_no_mistake_in_the_command(arguments, advice):
    assert advice in cachectl("seed", *arguments, "--optional", code=2).err

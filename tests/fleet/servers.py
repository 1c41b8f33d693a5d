"""Loopback servers that play a web host, GitHub Actions and GitLab as their documentation describes them."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

TOKEN = "token-that-must-stay-secret"
SIGNATURE = "signature-that-must-stay-secret"
TOKEN_HEADERS = ("Authorization", "PRIVATE-TOKEN", "JOB-TOKEN")


class Request(NamedTuple):
    target: str
    path: str
    query: dict
    headers: object

    @property
    def has_token(self):
        return any(name in self.headers for name in TOKEN_HEADERS)


class Reply(NamedTuple):
    status: int = 200
    body: object = b""  # bytes, or a value to send as JSON
    headers: dict | None = None
    cut_at: int | None = None


def redirect(url):
    return Reply(302, headers={"Location": url})


class Server:
    """Serves `files` by path. Replies queued in `interruptions` come first."""

    def __init__(self, tls=None):
        self.files = {}
        self.interruptions = []
        self.requests = []
        self._httpd = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._httpd.owner = self
        if tls:
            self._httpd.socket = tls.wrap_socket(self._httpd.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._httpd.server_port}"
        threading.Thread(target=self._httpd.serve_forever, args=(0.005,), daemon=True).start()

    def close(self):
        self._httpd.shutdown()
        self._httpd.server_close()

    def answer(self, request):
        return Reply(body=self.files[request.path]) if request.path in self.files else Reply(404)

    def page(self, request, items, wrap=lambda page: page):
        size = min(int(request.query.get("per_page", 30)), 100)
        number = int(request.query.get("page", 1))
        headers = {}
        if number * size < len(items):
            query = urlencode({**request.query, "page": number + 1})
            headers["Link"] = f'<{self.url}{self.next_path(request.path)}?{query}>; rel="next"'
        return Reply(body=wrap(items[(number - 1) * size : number * size]), headers=headers)

    def next_path(self, path):
        return path


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        owner, parts = self.server.owner, urlsplit(self.path)
        request = Request(self.path, parts.path, dict(parse_qsl(parts.query)), self.headers)
        owner.requests.append(request)
        reply = owner.interruptions.pop(0) if owner.interruptions else owner.answer(request)
        body = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        self.send_response(reply.status)
        for name, value in {"Content-Length": len(body), **(reply.headers or {})}.items():
            self.send_header(name, str(value))
        with suppress(ConnectionError):  # the client has given up
            self.end_headers()
            self.wfile.write(body[: reply.cut_at])

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


class Storage(Server):
    """The host behind a download's redirect. It rejects tokens, and a signed address works once."""

    def __init__(self):
        super().__init__()
        self._signed = 0

    def sign(self, data):
        self._signed += 1
        self.files[f"/blob/{self._signed}"] = data
        return f"{self.url}/blob/{self._signed}?sig={SIGNATURE}"

    def answer(self, request):
        if request.has_token or request.query.get("sig") != SIGNATURE or request.path not in self.files:
            return Reply(403, b"<Error><Code>AuthenticationFailed</Code></Error>")
        return Reply(body=self.files.pop(request.path))


class GitHub(Server):
    """An Enterprise Server, whose API has a path, with the private repository acme/kernels."""

    REPOSITORY_ID = 7

    def __init__(self, storage):
        super().__init__()
        self.api = f"{self.url}/api/v3"
        self.storage = storage
        self.runs, self.artifacts, self.contents = [], [], {}

    def upload(
        self,
        data,
        *,
        day,
        branch="main",
        event="schedule",
        conclusion="success",
        fork=False,
        gone=False,
        **fields,
    ):
        """Adds a run with one artifact, and returns the run."""
        number = len(self.runs) + 1
        run = {"id": 9000 + number, "head_branch": branch, "head_sha": f"{number:040x}"}
        self.runs.append(
            run
            | {
                "status": "completed" if conclusion else "in_progress",
                "conclusion": conclusion,
                "event": event,
            }
        )
        owners = {
            "repository_id": self.REPOSITORY_ID,
            "head_repository_id": 8 if fork else self.REPOSITORY_ID,
        }
        artifact = {
            "id": number,
            "name": "kernel-cache",
            "size_in_bytes": len(data),
            "expired": False,
            "created_at": f"2026-03-{day:02}T02:00:00Z",
            "digest": f"sha256:{hashlib.sha256(data).hexdigest()}",
            "workflow_run": run | owners,
        }
        self.artifacts.append(artifact | fields)
        self.contents[number] = None if gone or fields.get("expired") else data
        return run

    def next_path(self, path):
        return path.replace("/repos/acme/kernels/", f"/repositories/{self.REPOSITORY_ID}/")

    def answer(self, request):
        if request.headers.get("Authorization", f"Bearer {TOKEN}") != f"Bearer {TOKEN}":
            return Reply(401, {"message": "Bad credentials"})
        known = re.fullmatch(r"/api/v3/(?:repos/acme/kernels|repositories/7)/actions/(.*)", request.path)
        if not known or not request.has_token:
            return Reply(404, {"message": "Not Found"})
        query = request.query
        if known[1] == "runs":
            runs = [run for run in self.runs if query.get("head_sha") in (None, run["head_sha"])]
            runs = [run for run in runs if query.get("status") in (None, run["status"], run["conclusion"])]
            return self.page(request, runs, lambda page: {"total_count": len(runs), "workflow_runs": page})
        if listing := re.fullmatch(r"(?:runs/(\d+)/)?artifacts", known[1]):
            found = [a for a in self.artifacts if query.get("name") in (None, a["name"])]
            found = [a for a in found if not listing[1] or a["id"] + 9000 == int(listing[1])]
            return self.page(request, found, lambda page: {"total_count": len(found), "artifacts": page})
        if download := re.fullmatch(r"artifacts/(\d+)/zip", known[1]):
            data = self.contents[int(download[1])]
            return Reply(410) if data is None else redirect(self.storage.sign(data))
        return Reply(404)


class GitLab(Server):
    """The private project acme/gpu/kernels. A job token reaches downloads and merge requests only."""

    def __init__(self, storage):
        super().__init__()
        self.api = f"{self.url}/api/v4"
        self.storage = storage
        self.pipelines, self.jobs, self.merge_requests = [], {}, {}
        self.is_free_tier = False

    def upload(self, data, *, job="warm cache", ref="main", status="success", merge_from=None, child=False):
        """Adds a pipeline with one job, and returns the pipeline. `data` None: its artifacts expired."""
        number = 500 + len(self.pipelines)
        if merge_from:
            ref = f"refs/merge-requests/{number}/head"
            self.merge_requests[number] = {"source_project_id": merge_from, "target_project_id": 7}
        source = "parent_pipeline" if child else "merge_request_event" if merge_from else "push"
        pipeline = {"id": number, "ref": ref, "sha": f"{number:040x}", "status": status, "source": source}
        self.pipelines.insert(0, pipeline)
        self.jobs[number] = ({"id": number + 1000, "name": job, "status": "success"}, data)
        return pipeline

    def answer(self, request):
        if (request.headers.get("PRIVATE-TOKEN") or request.headers.get("JOB-TOKEN") or TOKEN) != TOKEN:
            return Reply(401, {"message": "401 Unauthorized"})
        known = re.fullmatch(r"/api/v4/projects/(?:acme%2Fgpu%2Fkernels|7)/(.*)", request.path)
        if not known or not request.has_token:
            return Reply(404, {"message": "404 Project Not Found"})
        if self.is_free_tier and "JOB-TOKEN" in request.headers:
            return Reply(404, {"message": "404 Project Not Found"})
        if found := re.fullmatch(r"jobs/(\d+)/artifacts", known[1]):
            return self._archive(int(found[1]) - 1000)
        if found := re.fullmatch(r"jobs/artifacts/([^/]+)/download", known[1]):
            latest = next(iter(self._matching({"ref": unquote(found[1]), "status": "success"})), None)
            named = latest and self.jobs[latest["id"]][0]["name"] == request.query["job"]
            return self._archive(latest["id"]) if named else Reply(404)
        if found := re.fullmatch(r"merge_requests/(\d+)", known[1]):
            return Reply(body=self.merge_requests[int(found[1])])
        if "JOB-TOKEN" in request.headers:
            return Reply(404, {"message": "404 Project Not Found"})
        if known[1] == "pipelines":
            return self.page(
                request, [p for p in self._matching(request.query) if p["source"] != "parent_pipeline"]
            )
        found = re.fullmatch(r"pipelines/(\d+)(/jobs)?", known[1])
        if not found or int(found[1]) not in self.jobs:
            return Reply(404)
        if found[2]:
            return self.page(request, [self.jobs[int(found[1])][0]])
        return Reply(body=next(p for p in self.pipelines if p["id"] == int(found[1])))

    def _matching(self, query):
        return [p for p in self.pipelines if all(query.get(f) in (None, p[f]) for f in ("ref", "status"))]

    def _archive(self, pipeline):
        data = self.jobs[pipeline][1]
        return Reply(404) if data is None else redirect(self.storage.sign(data))

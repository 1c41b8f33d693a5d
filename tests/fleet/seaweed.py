"""A real S3 server on loopback."""

import json
import os
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from cachectl.bundle import arrow
from tests.fleet.tools import tool

KEY, SECRET, REGION, BUCKET = "test-key", "test-secret", "us-east-1", "fleet"
SCOPED_KEY, SCOPED_PATH = "scoped-key", "fleet/team/kernels"  # this key may use only SCOPED_PATH/*
_SERVICES = ("master", "volume", "filer", "s3")


@contextmanager
def s3_server(directory):
    """Yields the endpoint's address, once it listens. `make_bucket` waits until it also works."""
    user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    scoped = {
        "name": "scoped",
        "credentials": [{"accessKey": SCOPED_KEY, "secretKey": SECRET}],
        "actions": [f"{action}:{SCOPED_PATH}/*" for action in ("Read", "List", "Write")],
    }
    (directory / "users.json").write_text(json.dumps({"identities": [user, scoped]}))
    ports = _free_ports([f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")])
    options = ports | {
        "dir": ".",
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 32,
        "volume.minFreeSpace": 0,
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "users.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    command = [tool("weed"), "server", *(f"-{name}={value}" for name, value in options.items())]
    env = os.environ | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
    with open(directory / "log", "wb") as log:
        server = subprocess.Popen(command, cwd=directory, env=env, stdout=log, stderr=log)
    try:
        _wait_for(ports["s3.port"], server, directory / "log")
        yield f"http://127.0.0.1:{ports['s3.port']}"
    finally:
        server.kill()  # a polite stop takes ten seconds
        server.wait()
        for service in _SERVICES:
            Path(f"/tmp/seaweedfs-{service}-grpc-{ports[f'{service}.port.grpc']}.sock").unlink(
                missing_ok=True
            )


def _free_ports(names):
    with ExitStack() as held:
        sockets = {name: held.enter_context(socket.create_server(("127.0.0.1", 0))) for name in names}
        return {name: listener.getsockname()[1] for name, listener in sockets.items()}


def _wait_for(port, server, log):
    deadline = time.monotonic() + 90
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    pytest.fail(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")


def make_bucket(endpoint):
    s3 = arrow.load("fs").S3FileSystem(
        access_key=KEY,
        secret_key=SECRET,
        region=REGION,
        endpoint_override=endpoint,
        allow_bucket_creation=True,
        request_timeout=60,
    )
    s3.create_dir(BUCKET)
    for name in ("first", "second"):  # in its first 15 seconds, a server holds back all writes but the first
        with s3.open_output_stream(f"{BUCKET}/{name}") as file:
            file.write(bytes(1 << 16))

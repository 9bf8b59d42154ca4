"""A real S3 server on loopback, and a proxy before it that can misbehave.

The server is MinIO, from conda-forge's `minio-server`. `BATCHSPEC_TEST_MINIO` or the PATH says
where it is. The fixture `bucket` in conftest.py offers it to tests.
"""

import http.client
import io
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pyarrow.parquet as pq
import pytest

KEY, SECRET = "dummy-key", "dummy-secret"


@contextmanager
def minio(folder):
    """Yields the port of a running server."""
    named = os.environ.get("BATCHSPEC_TEST_MINIO")
    if not (program := named or shutil.which("minio")):
        pytest.skip("needs MinIO: put `minio` on the PATH, or name it in BATCHSPEC_TEST_MINIO")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "BROWSER": "off", "UPDATE": "off"}
    # CI_CD lets it use a folder on the root disk.
    environment = {f"MINIO_{name}": value for name, value in (settings | {"CI_CD": "1"}).items()}
    command = [program, "server", "--quiet", f"--address=127.0.0.1:{port}", str(folder / "data")]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(
            command, env=environment | {"HOME": str(folder)}, stdout=log, stderr=log
        )
    try:
        deadline = time.monotonic() + 60
        while not _is_ready(port):
            assert server.poll() is None, (folder / "log").read_text()
            assert time.monotonic() < deadline, "MinIO did not start"
            time.sleep(0.05)
        yield port
    finally:
        server.kill()
        server.wait()


def _is_ready(port):
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    return False


def client_environment(port):
    """These settings leave an AWS client nothing to look for, on disk or on another host."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def use_endpoint(port, monkeypatch, **settings):
    """Points every client that this process, or a child, makes from now on at a loopback port."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
        monkeypatch.delenv(name)
    for name, value in (client_environment(port) | settings).items():
        monkeypatch.setenv(name, value)
    fsspec.get_filesystem_class("s3").clear_instance_cache()


def in_child(port, fault=None, *details):
    """A fault for `faults.start`, whose processes do not get the test's environment."""
    use_endpoint(port, pytest.MonkeyPatch())
    tempfile.tempdir = os.getcwd()  # A killed task leaves its staging folder there.
    if fault:
        fault(*details)


class Bucket:
    """A new bucket. Its own client always goes straight to the server."""

    def __init__(self, port):
        self.port, self.url = port, f"s3://test-{uuid.uuid4().hex[:12]}"
        self.fs = fsspec.filesystem(
            "s3",
            key=KEY,
            secret=SECRET,
            endpoint_url=f"http://127.0.0.1:{port}",
            use_listings_cache=False,
        )
        self.fs.mkdir(self.url)

    def names(self, folder=""):
        """Every key under `folder`, relative to it."""
        root = f"{self.url}/{folder}".removeprefix("s3://").rstrip("/")
        return sorted(path.removeprefix(f"{root}/") for path in self.fs.find(root))

    def read(self, name):
        return self.fs.cat_file(f"{self.url}/{name}")

    def write(self, name, content):
        self.fs.pipe_file(f"{self.url}/{name}", content)

    def texts(self, out="out"):
        """Like `running.texts`."""
        parts = (self.read(f"{out}/data/{name}") for name in self.names(f"{out}/data"))
        rows = (row for part in parts for row in pq.read_table(io.BytesIO(part)).to_pylist())
        return sorted((row["row_index"], row["sample_index"], row["completion"]) for row in rows)


class Proxy:
    """Passes each request to `handle(request, forward)`, which returns the reply, or None to
    close the connection without one. A reply is a status, headers and a body.
    """

    def __init__(self, server_port, handle):
        class Handler(BaseHTTPRequestHandler):
            protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

            def do_GET(self):
                self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                if (reply := handle(self, self.forward)) is None:
                    self.close_connection = True
                    return
                status, headers, body = reply
                self.send_response_only(status)
                for name, value in ({"Content-Length": len(body)} | headers).items():
                    self.send_header(name, value)
                with suppress(ConnectionError):
                    self.end_headers()
                    self.wfile.write(body)

            do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

            def forward(self):
                with closing(http.client.HTTPConnection("127.0.0.1", server_port)) as server:
                    server.request(self.command, self.path, self.body, dict(self.headers))
                    reply = server.getresponse()
                    headers = dict(reply.getheaders())
                    headers.pop("Transfer-Encoding", None)
                    return reply.status, headers, reply.read()

            def handle(self):
                with suppress(ConnectionError):  # The client may have been killed.
                    super().handle()

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


def s3_error(status, code):
    return status, {}, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()

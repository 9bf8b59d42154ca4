"""Loopback servers: one for plain files, and a mock of the Hub's dataset API."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

DROP, CUT = "drop", "cut"


class LoopbackServer:
    def __init__(self, handler):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class FileServer(LoopbackServer):
    def __init__(self):
        self.files = {}
        self.requests = []
        # Requests whose path holds a key get its statuses first. DROP closes without an answer.
        self.busy = {}
        self.faults = {}  # The request with a key's number gets DROP, or CUT for half a body.
        self.ranges = True
        self.cut_after = None  # A body ends after this many bytes, short of its declared length.
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, headers, body = outer._respond(self.path, self.headers.get("Range"))
                fault = outer.faults.pop(len(outer.requests) - 1, None)
                if DROP in (status, fault):
                    return
                sent = len(body) // 2 if fault == CUT else outer.cut_after
                self.send_response(status)
                for name, value in {**headers, "Content-Length": len(body)}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                with suppress(ConnectionError):
                    self.wfile.write(b"" if self.command == "HEAD" else body[:sent])

            do_HEAD = do_POST = do_GET

            def log_message(self, *arguments):
                pass

        super().__init__(Handler)

    def answer(self, path):
        if (body := self.files.get(path)) is None:
            return 404, {}, b""
        return 200, {"ETag": hashlib.sha1(body).hexdigest()}, body

    def _respond(self, target, byte_range):
        path = unquote(urlsplit(target).path)
        self.requests.append(path)
        for part, statuses in self.busy.items():
            if part in path and statuses:
                return statuses.pop(), {}, b""
        status, headers, body = self.answer(path)
        if status == 200 and byte_range and self.ranges:
            first, last, *_ = map(int, [*re.findall(r"\d+", byte_range), len(body)])
            headers["Content-Range"] = f"bytes {first}-{min(last, len(body) - 1)}/{len(body)}"
            return 206, headers, body[first : last + 1]
        return status, headers, body


class Hub(FileServer):
    """Holds one dataset, `org/corpus`."""

    def __init__(self):
        super().__init__()
        self.commits = {}

    def commit(self, files):
        self.main = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[self.main] = files
        return self.main

    def answer(self, path):
        route = r"(?:/api)?/datasets/org/corpus(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        if not (match := re.fullmatch(route, path)):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        call, revision, name = match.groups()
        commit = self.main if revision in (None, "main") else revision
        if (files := self.commits.get(commit)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        headers = {"X-Repo-Commit": commit}
        if call in (None, "revision"):
            return 200, headers, json.dumps({"id": "org/corpus", "sha": commit}).encode()
        if call == "resolve" and name in files:
            return 200, headers | {"ETag": hashlib.sha1(files[name]).hexdigest()}, files[name]
        if call == "tree" and (entries := _tree(files, f"{name}/".lstrip("/"))):
            return 200, headers, json.dumps(entries).encode()
        return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""


def _tree(files, prefix):
    children = {prefix + n[len(prefix) :].split("/")[0] for n in files if n.startswith(prefix)}
    kinds = {path: "file" if path in files else "directory" for path in sorted(children)}
    return [
        {"type": kind, "path": path, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
        for path, kind in kinds.items()
        for body in [files.get(path, b"")]
    ]

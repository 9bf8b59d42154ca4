"""A loopback mock of the Hub's upload API, for one dataset. It speaks Git LFS, and not Xet."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

from servers import LoopbackServer


class UploadHub(LoopbackServer):
    def __init__(self):
        self.created = None  # the request that created the dataset
        self.commits = [{".gitattributes": b"*.parquet filter=lfs\n"}]
        self.before_commit = lambda: None
        self._blobs = {}
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, reply = outer._answer(unquote(urlsplit(self.path).path), body)
                reply = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
                if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                    status, reply = 206, reply[int(span[1]) : int(span[2]) + 1]
                self.send_response(status)
                self.send_header("Content-Length", str(len(reply)))
                self.end_headers()
                self.wfile.write(reply)

            do_POST = do_PUT = do_GET

            def log_message(self, *arguments):
                pass

        super().__init__(Handler)

    @property
    def files(self):
        return self.commits[-1]

    @property
    def head(self):
        return f"{len(self.commits) - 1:040d}"

    def _answer(self, path, body):
        if path == "/api/repos/create":
            status, self.created = 409 if self.created else 200, self.created or json.loads(body)
            return status, {"url": f"{self.url}/datasets/org/set"}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/datasets/org/set.git/info/lfs/objects/batch":
            objects = json.loads(body)["objects"]
            for each in objects:
                each["actions"] = {"upload": {"href": f"{self.url}/blobs"}}
            return 200, {"transfer": "basic", "objects": objects}
        if path == "/blobs":
            self._blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, b""
        if not (match := re.fullmatch(r"(?:/api)?/datasets/org/set/(\w+)/(\w+)/?(.*)", path)):
            return 404, {"error": f"no route {path}"}
        call, revision, name = match.groups()
        files = self.files if revision == "main" else self.commits[int(revision)]
        if call == "revision":
            return 200, {"id": "org/set", "sha": self.head}
        if call == "tree":
            listed = (n for n in files if n.startswith(name))
            return 200, [
                {"type": "file", "path": n, "size": len(files[n]), "oid": "0"} for n in listed
            ]
        if call == "resolve":
            return 200, files[name]
        if call == "preupload":
            names = [file["path"] for file in json.loads(body)["files"]]
            modes = {n: "lfs" if n.endswith(".parquet") else "regular" for n in names}
            return 200, {
                "files": [{"path": n, "uploadMode": modes[n], "shouldIgnore": False} for n in names]
            }
        return self._commit(map(json.loads, body.splitlines()))

    def _commit(self, lines):
        self.before_commit()
        files = dict(self.files)
        for kind, value in ((line["key"], line["value"]) for line in lines):
            if kind == "header" and value.get("parentCommit", self.head) != self.head:
                return 412, {"error": "A commit has happened since"}
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self._blobs[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        self.commits.append(files)
        url = f"{self.url}/datasets/org/set/commit/{self.head}"
        return 200, {"commitUrl": url, "commitOid": self.head}

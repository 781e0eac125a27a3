"""As much of the Hugging Face Hub's API as a download uses, on loopback."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

MODEL = "acme/digits"


class MockHub(ThreadingHTTPServer):
    """It has one model. `refusals` gives a status for each path that holds its key."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs, self.refusals = {}, {}, {}

    def push(self, files, *refs):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        self.refs |= dict.fromkeys([commit, *refs], commit)
        return commit

    def answer(self, path):
        """The status, the headers and the body."""
        if refusals := [status for part, status in self.refusals.items() if part in path]:
            return refusals[0], {}, b""
        if MODEL not in path:
            return 401, {}, b""  # as the hub does, so as not to give away which private models there are
        kind, revision, name = [*path.partition(MODEL)[2].split("/", 3)[1:], "", "", ""][:3]
        if not (commit := self.refs.get(unquote(revision) or "main")):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = self.commits[commit]
        ids = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if kind == "resolve":
            return 200, {"X-Repo-Commit": commit, "ETag": ids[unquote(name)]}, files[unquote(name)]
        listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": ids[name]} for name in files]
        info = {"id": MODEL, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return 200, {}, json.dumps(listing if kind == "tree" else info).encode()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.answer(urlsplit(self.path).path)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

"""As much of the Hugging Face Hub as its client needs to download a model, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_PATH = re.compile(r"/(api/models/)?([^/]+/[^/]+)(?:/(resolve|revision|tree)/([^/]+)/?(.*))?")


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        # By model and by branch, tag or commit: the commit and its files.
        self.models = {}
        # Each one's token, method and path.
        self.requests = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def push(self, model, folder, *names):
        """Returns the commit, which main and `names` now stand for."""
        paths = sorted(each for each in folder.rglob("*") if each.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.models.setdefault(model, {}).update(dict.fromkeys([commit, "main", *names], (commit, files)))
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        # Not the client's telemetry, nor the kernel that bitsandbytes asks for on some CPUs.
        if self.path != "/api/agent-harnesses" and "kernels-community" not in self.path:
            self.server.requests.append((token, self.command, self.path))
        status, headers, body = self._answer()
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def _answer(self):
        match = _PATH.fullmatch(urlsplit(self.path).path)
        if not match or (model := match[2]) not in self.server.models:
            return 404, {"X-Error-Code": "RepoNotFound"}, {}
        kind, revision, name = match[3], unquote(match[4] or "main"), unquote(match[5] or "")
        if revision not in self.server.models[model]:
            return 404, {"X-Error-Code": "RevisionNotFound"}, {}
        commit, files = self.server.models[model][revision]
        headers = {"X-Repo-Commit": commit}
        if kind == "resolve" and name in files:
            return 200, headers | {"ETag": f'"{_digest(files[name])}"'}, files[name]
        if kind == "tree" and (found := [each for each in files if each.startswith(name)]):
            entries = [
                {"type": "file", "path": each, "size": len(files[each]), "oid": _digest(files[each])}
                for each in found
            ]
            return 200, headers, entries
        if kind in (None, "revision"):
            return 200, headers, {"id": model, "sha": commit}
        return 404, headers | {"X-Error-Code": "EntryNotFound"}, {}

    def log_message(self, *_):
        pass


def _digest(content):
    return hashlib.sha1(content).hexdigest()

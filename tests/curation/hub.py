"""A Hub on loopback. It serves the folders under a root as data sets, two entries to a page."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_allowed_in_tests"
COMMITS = {"main": "a" * 40, "v1": "b" * 40}
_ROUTE = re.compile(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(tree|revision|resolve|paths-info)/([^/]+)/?(.*))?")


class Hub(ThreadingHTTPServer):
    """ROOT/OWNER/NAME/BRANCH is a revision. The data set `org/gated` needs TOKEN."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.busy = set()
        """Words. The first request that has one gets a 429."""
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        hub.requests.append(f"{self.command} {self.path}")
        if words := {word for word in hub.busy if word in hub.requests[-1]}:
            hub.busy -= words
            return self.reply(429, Retry_After=0)
        route = _ROUTE.fullmatch(unquote(url.path))
        if not route or not (hub.root / route[1]).is_dir():
            return self.reply(404, X_Error_Code="RepoNotFound")
        name, verb, revision, path = route.groups()
        branch = {commit: branch for branch, commit in COMMITS.items()}.get(revision, revision or "main")
        if not (folder := hub.root / name / branch).is_dir():
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if verb in (None, "revision"):
            return self.reply(200, {"id": name, "sha": COMMITS[branch]})
        # As on the real Hub, a gated data set's card and listing are open to all.
        locked = name == "org/gated" and self.headers.get("Authorization") != f"Bearer {TOKEN}"
        if locked and verb == "resolve" and path != "README.md":
            return self.reply(401, X_Error_Code="GatedRepo")
        if verb == "paths-info":
            return self.reply(200, [_entry(folder, folder / one) for one in form["paths"] if (folder / one).exists()])
        if not (folder / path).exists():
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMITS[branch])
        if verb == "tree":
            return self.page(folder, path, url)
        data = (folder / path).read_bytes()
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', "X_Repo_Commit": COMMITS[branch]}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self.reply(206, data[int(wanted[1]) : int(wanted[2] or len(data)) + 1], **headers)
        return self.reply(200, data, **headers)

    do_HEAD = do_POST = do_GET

    def page(self, folder, path, url):
        query = parse_qs(url.query)
        deep, start = query.get("recursive", [""])[0].lower() == "true", int(query.get("cursor", [0])[0])
        entries = [_entry(folder, one) for one in sorted((folder / path).glob("**/*" if deep else "*"))]
        link = f'<{self.server.url}{url.path}?recursive={deep}&cursor={start + 2}>; rel="next"'
        self.reply(200, entries[start : start + 2], **{"Link": link} if start + 2 < len(entries) else {})


def _entry(folder, path):
    data = path.read_bytes() if path.is_file() else b""
    kind, oid = "file" if path.is_file() else "directory", hashlib.sha1(data).hexdigest()
    return {"type": kind, "path": str(path.relative_to(folder)), "size": len(data), "oid": oid}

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
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.busy = set()
        """The first request that holds each of these texts gets a 429."""
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, status, body=b"", **headers):
        if not isinstance(body, bytes):
            body = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        hub = self.server
        url = urlsplit(self.path)
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        hub.requests.append(f"{self.command} {self.path}")
        rate_limited = {text for text in hub.busy if text in hub.requests[-1]}
        if rate_limited:
            hub.busy -= rate_limited
            return self.reply(429, Retry_After=0)
        route = _ROUTE.fullmatch(unquote(url.path))
        if not route or not (hub.root / route[1]).is_dir():
            return self.reply(404, X_Error_Code="RepoNotFound")
        name, verb, revision, path = route.groups()
        branch = {commit: branch for branch, commit in COMMITS.items()}.get(revision, revision or "main")
        folder = hub.root / name / branch
        if not folder.is_dir():
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if verb in (None, "revision"):
            return self.reply(200, {"id": name, "sha": COMMITS[branch]})
        # As on the real Hub, a gated data set's card and listing are open to all.
        locked = name == "org/gated" and self.headers.get("Authorization") != f"Bearer {TOKEN}"
        if locked and verb == "resolve" and path != "README.md":
            return self.reply(401, X_Error_Code="GatedRepo")
        if verb == "paths-info":
            files = [folder / file for file in form["paths"]]
            return self.reply(200, [_entry(folder, file) for file in files if file.exists()])
        if not (folder / path).exists():
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMITS[branch])
        if verb == "tree":
            return self.page(folder, path, url)
        data = (folder / path).read_bytes()
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', "X_Repo_Commit": COMMITS[branch]}
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if byte_range:
            return self.reply(206, data[int(byte_range[1]) : int(byte_range[2] or len(data)) + 1], **headers)
        return self.reply(200, data, **headers)

    do_HEAD = do_POST = do_GET

    def page(self, folder, path, url):
        query = parse_qs(url.query)
        recursive = query.get("recursive", [""])[0].lower() == "true"
        start = int(query.get("cursor", [0])[0])
        end = start + 2
        pattern = "**/*" if recursive else "*"
        entries = [_entry(folder, file) for file in sorted((folder / path).glob(pattern))]
        headers = {}
        if end < len(entries):
            headers["Link"] = f'<{self.server.url}{url.path}?recursive={recursive}&cursor={end}>; rel="next"'
        self.reply(200, entries[start:end], **headers)


def _entry(folder, path):
    if path.is_file():
        kind = "file"
        data = path.read_bytes()
    else:
        kind = "directory"
        data = b""
    oid = hashlib.sha1(data).hexdigest()
    return {"type": kind, "path": str(path.relative_to(folder)), "size": len(data), "oid": oid}

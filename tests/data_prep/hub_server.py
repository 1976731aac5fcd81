"""A small Hub on loopback, which can be told to misbehave."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # (repository, commit or "main") -> (commit, files, card)
        self.gated = set()
        self.fault = lambda method, path: None  # a status code, or "half"
        self.storage = self  # the server that large files are redirected to
        self.requests = []  # (method, path, headers)
        self.served = []  # (file, start, stop)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, repository, files, card=None):
        commit = hashlib.sha1(repr((repository, files)).encode()).hexdigest()
        self.commits[repository, "main"] = self.commits[repository, commit] = (commit, files, card)
        return commit

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path, self.headers))
        self.fault = hub.fault(self.command, path)
        if isinstance(self.fault, int):
            return self.reply(self.fault, headers={"Retry-After": "7"} if self.fault == 429 else {})
        route = re.fullmatch(r"(?:/api)?(?:/datasets)?/([^/]+/[^/]+)/(revision|tree|resolve|blob)/([^/]+)/?(.*)", path)
        repository, action, revision, name = route.groups() if route else [None] * 4
        if repository in hub.gated:
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        if (repository, revision) not in hub.commits:
            code = "RevisionNotFound" if (repository, "main") in hub.commits else "RepoNotFound"
            return self.reply(404, headers={"X-Error-Code": code})
        commit, files, card = hub.commits[repository, revision]
        if action == "revision":
            return self.reply(200, json.dumps({"id": repository, "sha": commit, "cardData": card}).encode())
        if action == "tree":
            tree = [{"type": "file", "path": name, "size": len(content), "oid": "0"} for name, content in files.items()]
            return self.reply(200, json.dumps(tree).encode())
        if name not in files:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = files[name]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        if action == "resolve" and name.endswith(".parquet"):
            link = f"{hub.storage.url}/{repository}/blob/{commit}/{name}"
            return self.reply(302, headers=headers | {"Location": link, "X-Linked-Size": len(content)})
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, stop = (int(wanted[1]), int(wanted[2] or len(content) - 1) + 1) if wanted else (0, len(content))
        if wanted:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
        if self.command == "GET":
            hub.served.append((name, start, stop))
        return self.reply(206 if wanted else 200, content[start:stop], headers)

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if self.fault == "half" else body)

"""A folder served on loopback, by a server that can be told to misbehave."""

import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FileServer(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.requests = Counter()
        self.fault = lambda name, attempt: None  # a status code, "drop", "half" or "flip"
        self.authorization = None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server, name = self.server, self.path.lstrip("/")
        server.requests[name] += 1
        fault, path = server.fault(name, server.requests[name]), server.folder / name
        fault = 401 if self.headers["Authorization"] != server.authorization else fault if path.is_file() else 404
        if isinstance(fault, int):
            self.send_error(fault)
        elif fault != "drop":
            body = path.read_bytes()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write({"half": body[: len(body) // 2], "flip": body[::-1]}.get(fault, body))

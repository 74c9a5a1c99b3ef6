"""An imitation of the Hub's model routes on loopback, for repositories that are made on the spot."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "a" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self, repositories):
        """`repositories` maps an id to its folder. Those that start with `owner/gated` are gated."""
        super().__init__(("127.0.0.1", 0), _Routes)
        self.repositories = repositories
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client that has read a header hangs up."""


class _Routes(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        name = "/".join(parts[:2])
        folder = self.server.repositories.get(name)
        if folder is None:
            self._reply(404, b"", **{"X-Error-Code": "RepoNotFound"})
        elif self.path.startswith("/api/"):
            files = [{"rfilename": file.name, "size": file.stat().st_size} for file in folder.iterdir()]
            self._reply(200, json.dumps({"id": name, "sha": COMMIT, "siblings": files}).encode())
        elif name.startswith("owner/gated"):
            self._reply(401, b"", **{"X-Error-Code": "GatedRepo"})
        else:
            content = (folder / parts[-1]).read_bytes()
            self._reply(200, content, ETag=hashlib.sha256(content).hexdigest(), **{"X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def _reply(self, status, content, **headers):
        self.send_response(status)
        for key, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass

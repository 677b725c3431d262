"""A loopback stand-in for the Hugging Face hub. `env` points the real client at it."""

import hashlib
import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.support.models import model_files

TOKEN = "hf_stand_in"
COMMITS = {"main": "a" * 40, "v1": "b" * 40}
LEFTOVERS = dict.fromkeys([".gitattributes", "README.md", "onnx/config.json", "pytorch_model.bin"], b"x")
KEPT = model_files() | {"vocab[1].txt": b"x"}
OLDER = KEPT | {"tokenizer.json": b"{}"}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path).removeprefix("/api/models")
        if self.server.misbehaves(self, path):
            return None
        _, _, name, *rest = path.split("/", 5)
        action, revision, *file = rest or ("revision", "main")
        commit = COMMITS.get(revision, revision)
        if name == "gated" and action == "resolve":
            return self.answer(401, headers={"X-Error-Code": "GatedRepo"})
        if self.server.fails_downloads and action == "resolve":
            return self.answer(421)  # unlike a 5xx, the client gives up at once
        may_read = name == "private" and self.headers["Authorization"] == f"Bearer {TOKEN}"
        if name not in ("tiny", "gated") and not may_read:
            return self.answer(401, headers={"X-Error-Code": "RepoNotFound"})
        if commit not in COMMITS.values():
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = self.server.files if commit == COMMITS["main"] else OLDER
        ids = {path: hashlib.sha1(data).hexdigest() for path, data in files.items()}
        if action == "revision":
            return self.answer(200, json.dumps({"id": f"acme/{name}", "sha": commit}).encode())
        if action == "tree":
            tree = [
                {"type": "file", "path": path, "size": len(files[path]), "oid": ids[path]} for path in files
            ]
            return self.answer(200, json.dumps(tree).encode())
        self.server.fetched.add(file[0])
        return self.answer(200, files[file[0]], {"ETag": f'"{ids[file[0]]}"', "X-Repo-Commit": commit})

    do_HEAD = do_GET

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving_hub(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.fetched, server.fails_downloads = KEPT | LEFTOVERS, set(), False
        server.misbehaves = lambda request, path: False  # true if it has answered in the hub's place
        server.env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(folder / "hf"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()

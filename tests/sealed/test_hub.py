"""The real hub client against a loopback stand-in for the hub."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from sealgate.errors import InputError
from sealgate.sealed import model_digest
from sealgate_server.hub import resolve_model
from tests.support.cli import sealgate, sealgate_json
from tests.support.models import SHARDS, model_files, write_files

COMMITS = {"main": "a" * 40, "v1": "b" * 40}
LEFTOVERS = dict.fromkeys([".gitattributes", "README.md", "onnx/config.json", "pytorch_model.bin"], b"x")
KEPT = model_files() | {"vocab[1].txt": b"x"}
OLDER = KEPT | {"tokenizer.json": b"{}"}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path).removeprefix("/api/models")
        _, _, name, *rest = path.split("/", 5)
        action, revision, *file = rest or ("revision", "main")
        commit = COMMITS.get(revision, revision)
        if name == "gated" and action == "resolve":
            return self.answer(401, headers={"X-Error-Code": "GatedRepo"})
        if name not in ("tiny", "gated"):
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


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.fetched = KEPT | LEFTOVERS, set()
        server.env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_an_id_gives_a_clones_digest_from_only_the_needed_files_and_then_offline(hub, tmp_path):
    clone = write_files(tmp_path / "clone", hub.files | {".git/HEAD": b"x"})
    online = sealgate("model", "digest", "acme/tiny", env=hub.env)
    assert online.stdout == model_digest(clone) + "\n", online.stderr
    assert "Downloading acme/tiny" in online.stderr
    assert hub.fetched == set(KEPT)
    hub.shutdown()
    hub.server_close()
    for offline in ({}, {"HF_HUB_OFFLINE": "1"}):
        cached = sealgate("model", "digest", "acme/tiny", env=hub.env | offline)
        assert cached.stdout == online.stdout
        assert "Downloading" not in cached.stderr


@pytest.mark.parametrize("revision", ["v1", COMMITS["v1"]])
def test_a_revision(hub, tmp_path, revision):
    digest = model_digest(write_files(tmp_path / "older", OLDER))
    assert sealgate_json("model", "digest", f"acme/tiny@{revision}", env=hub.env) == (0, {"digest": digest})


def test_remote_code_is_refused_before_the_weights_are_fetched(hub):
    hub.files["config.json"] = b'{"auto_map": {"AutoModel": "a.B"}}'
    code, report = sealgate_json("model", "digest", "acme/tiny", env=hub.env)
    assert code == 2
    assert "acme/tiny asks for remote code" in report["message"]
    assert hub.fetched.isdisjoint(SHARDS)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("acme/typo", "neither a folder nor"),
        ("acme/gated", "gated model"),
        ("acme/tiny@v9", "no such branch"),
    ],
)
def test_what_the_hub_refuses(hub, name, said):
    code, report = sealgate_json("model", "digest", name, env=hub.env)
    assert code == 2
    assert said in report["message"]


def test_a_hub_that_is_down(hub):
    hub.shutdown()
    hub.server_close()
    code, report = sealgate_json("model", "digest", "acme/tiny", env=hub.env)
    assert code == 1
    assert "cannot be downloaded" in report["message"]


@pytest.mark.parametrize(
    "name", ["", "typo", "./a/b", "a/b/c", "a/b/", "~nobody-here/a", "a/b@c/../d", "x" * 999]
)
def test_a_mistyped_folder_is_not_sent_to_the_hub(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("sealgate_server.hub.HfApi")
    with pytest.raises(InputError, match="there is no folder"):
        resolve_model(name)


def test_a_folder_comes_before_an_id_of_the_same_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("sealgate_server.hub.HfApi")
    folder = write_files(tmp_path / "acme" / "tiny", model_files())
    assert resolve_model("acme/tiny") == folder
    with pytest.raises(InputError, match="no folder `tiyn` in acme"):
        resolve_model("acme/tiyn")
    with pytest.raises(InputError, match="is not a folder"):
        resolve_model("acme/tiny/config.json")

"""The real hub client against a loopback stand-in for the hub."""

import pytest

from sealgate.errors import InputError
from sealgate.sealed import model_digest
from sealgate_server.hub import resolve_model
from tests.support.cli import sealgate, sealgate_json
from tests.support.hub import COMMITS, KEPT, OLDER, serving_hub
from tests.support.models import SHARDS, model_files, write_files


@pytest.fixture
def hub(tmp_path):
    with serving_hub(tmp_path) as server:
        yield server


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

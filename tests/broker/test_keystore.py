import base64
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sealgate.errors import InputError
from sealgate_server.broker.keystore import FolderKeyStore

DIGEST, OTHER = "sha256:" + "ab" * 32, "sha256:" + "cd" * 32


@pytest.fixture
def store(tmp_path):
    return FolderKeyStore(tmp_path / "owner" / "keys")


def test_each_model_gets_one_private_key(store):
    assert store.get(DIGEST) is None
    assert not store.folder.exists()
    key = store.get_or_create(DIGEST)
    assert len(key) == 32
    assert store.get(OTHER) is None
    assert store.get_or_create(OTHER) != key
    assert FolderKeyStore(store.folder).get(DIGEST) == store.get_or_create(DIGEST) == key
    assert store.folder.stat().st_mode & 0o777 == 0o700
    assert [file.stat().st_mode & 0o777 for file in store.folder.iterdir()] == [0o600, 0o600]


def test_callers_that_race_get_the_same_key(store, monkeypatch):
    all_have_a_key, link = threading.Barrier(8), os.link

    def link_together(*paths):
        all_have_a_key.wait(30)
        link(*paths)

    monkeypatch.setattr(os, "link", link_together)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(store.get_or_create, [DIGEST] * 8)) == {store.get(DIGEST)}
    assert list(store.folder.iterdir()) == [store.path(DIGEST)]


def changed(**fields):
    return lambda text: json.dumps(json.loads(text) | fields)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:-10],
        lambda text: text.replace('"key":"', '"key":"","').replace('=","checksum', '=":"","checksum'),
        changed(version=2),
        changed(model=OTHER),
        changed(key=base64.b64encode(bytes(32)).decode()),
        changed(key=base64.b64encode(bytes(16)).decode()),
    ],
)
def test_a_damaged_key_file_is_reported_and_left_alone(store, damage):
    key = store.get_or_create(DIGEST)
    path = store.path(DIGEST)
    damaged = damage(path.read_text())
    path.write_text(damaged)
    for read in (store.get, store.get_or_create):
        with pytest.raises(InputError, match=f"{path.name} is damaged") as caught:
            read(DIGEST)
        assert base64.b64encode(key).decode()[:12] not in str(caught.value)
    assert path.read_text() == damaged


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("unmounted")])
def test_something_else_in_a_keys_place_is_not_taken_for_no_key(store, make):
    store.folder.mkdir(parents=True)
    make(store.path(DIGEST))
    for read in (store.get, store.get_or_create):
        with pytest.raises(InputError, match="not a regular file"):
            read(DIGEST)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_key_restored_through_an_editor(store, encoding):
    key = store.get_or_create(DIGEST)
    path = store.path(DIGEST)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert store.get(DIGEST) == key


@pytest.mark.parametrize("digest", ["", "sha256:../x", "ab" * 32, DIGEST + "\n"])
def test_only_a_digest_names_a_key(store, digest):
    for read in (store.get, store.get_or_create):
        with pytest.raises(InputError, match="not a model digest"):
            read(digest)


def test_a_file_in_place_of_the_folder(tmp_path):
    (tmp_path / "keys").touch()
    store = FolderKeyStore(tmp_path / "keys")
    for read in (store.get, store.get_or_create):
        with pytest.raises(InputError, match="keys"):
            read(DIGEST)
